"""The tokens that can stand in for a prompt's own: like ones, which keep its sense, and unlike ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.models.model import Model
from graphs.schema.tokens import shape_of, token_text

_NEIGHBOURS = 32
_COMMON = 400  # of one shape. Tokenizers number their tokens roughly by how common they are
_UNLIKE = 12
_STEM = 4  # letters
_FIT_WEIGHT = 0.03  # of a logit in that place, against the cosine
_NEAR_ENOUGH = 0.5  # of the last neighbour's cosine
_ROWS = 4096  # of the unembedding at a time
_LETTERS = ("lower", "capital", "upper")


@dataclass(frozen=True)
class Choices:
    """The substitutes for one position."""

    nearest: list[int]  # the tokens of its shape, by the cosine of their unembeddings with its own
    fit: dict[int, float]  # the logit of each in that place, less that of the prompt's own token
    swap: list[int]  # the nearest of that shape among the prompt's other tokens, if it is near enough
    like: list[int]  # those of `nearest` that have another stem and are not in the prompt, best first
    unlike: list[int]  # common words that are far from it


class Substitutes:
    def __init__(self, model: Model, forward: ForwardPass, token_ids: Sequence[int]) -> None:
        self._model = model
        self._vocabulary = model.vocabulary
        self._forward = forward
        self._token_ids = token_ids
        self._shapes = torch.tensor(model.vocabulary.shapes, device=model.device)
        self._found: dict[int, Choices] = {}
        self._common: dict[int, list[int]] = {}  # by shape

    def free_positions(self, last: int) -> list[int]:
        """Those up to `last` that may change: all but special tokens and a chat template's own."""
        fixed = self._vocabulary.template_positions(self._token_ids)
        shapes = self._vocabulary.shapes
        return [
            p for p, token in enumerate(self._token_ids[: last + 1]) if shapes[token] >= 0 and p not in fixed
        ]

    def __getitem__(self, position: int) -> Choices:
        self.prepare([position])
        return self._found[position]

    def prepare(self, positions: Sequence[int]) -> None:
        """Finds the choices of several positions in one pass over the vocabulary."""
        if not (missing := [position for position in positions if position not in self._found]):
            return
        unembedding = self._model.transformer.unembedding
        rows = unembedding.rows(self._forward.tokens[missing]) - unembedding.mean_row
        rows = torch.nn.functional.normalize(rows, dim=1)
        cosines = (unembedding.linear(rows) - (rows @ unembedding.mean_row)[:, None]) / self._norms
        for position, own in zip(missing, cosines, strict=True):
            self._found[position] = self._choices(position, own)

    def word(self, token: int) -> str:
        """What a token shares with its other spellings, such as the one that starts a line."""
        text = self._vocabulary.text_of(token)
        return text.strip().casefold() or text

    def spelled_as(self, token: int, pattern: int) -> int | None:
        """The token with the space and the capitals of `pattern`, if the vocabulary has that."""
        shape = shape_of(self._vocabulary.bytes_of(pattern))
        if shape_of(spelling := self._vocabulary.bytes_of(token)) == shape:
            return token
        text = token_text(spelling).strip()
        text = {"lower": text.lower(), "capital": text.capitalize(), "upper": text.upper()}.get(
            shape.sort, text
        )
        return self._vocabulary.by_spelling.get((" " * shape.has_space + text).encode())

    @cached_property
    def _norms(self) -> Float[Tensor, "vocabulary"]:
        unembedding = self._model.transformer.unembedding
        pieces = (rows - unembedding.mean_row for rows in unembedding.table.split(_ROWS))
        return torch.cat([piece.norm(dim=1) for piece in pieces]).clamp(min=1e-12)

    def _choices(self, position: int, cosines: Float[Tensor, "vocabulary"]) -> Choices:
        token = self._token_ids[position]
        is_other = self._shapes >= 0
        is_other[token] = False
        is_alike = is_other & (self._shapes == self._shapes[token])
        # A rare shape is filled up with the nearest of any other.
        nearness = (cosines + 2 * is_alike).where(is_other, -torch.inf)
        nearest = nearness.topk(min(_NEIGHBOURS, int(is_other.sum()))).indices
        fit = torch.zeros_like(cosines[nearest])
        if position:
            before = self._forward.residuals[-1][position - 1, None]
            fit = self._model.logits_among(before, nearest)[0]
            fit -= self._model.logits_among(before, self._forward.tokens[position, None])[0]
        is_near = is_alike & (cosines >= _NEAR_ENOUGH * cosines[nearest[-1]])
        in_prompt = self._forward.tokens[is_near[self._forward.tokens]]
        best = nearest[(nearness[nearest] + _FIT_WEIGHT * fit).argsort(descending=True)].tolist()
        taken = set(map(self.word, self._token_ids))
        like = [t for t in best if self.word(t) not in taken and not self._shares_stem(t, token)] or best
        return Choices(
            nearest=nearest.tolist(),
            fit=dict(zip(nearest.tolist(), fit.tolist(), strict=True)),
            swap=in_prompt[cosines[in_prompt].argsort()[-1:]].tolist(),
            like=like,
            unlike=self._unlike(position, cosines),
        )

    def _unlike(self, position: int, cosines: Float[Tensor, "vocabulary"]) -> list[int]:
        """Any two numbers or signs are alike, so those give way to words."""
        token = self._token_ids[position]
        shape = shape_of(self._vocabulary.bytes_of(token))
        if shape.sort not in _LETTERS:
            token = self._vocabulary.by_spelling.get(b" " * shape.has_space + b"a", token)
        if (shape_number := self._vocabulary.shapes[token]) not in self._common:
            self._common[shape_number] = self._commonest(shape_number)
        common = self._common[shape_number]
        far = [common[i] for i in cosines[common].argsort()[: (len(common) + 1) // 2].tolist()]
        return random.Random(position).sample(sorted(far), min(_UNLIKE, len(far)))

    def _commonest(self, shape: int) -> list[int]:
        """The first tokens of a shape, or of any if it is rare, that are not in the prompt.

        The very first are letters and pieces of words, so the longer ones are taken where there are enough.
        """
        is_of_shape = self._shapes == shape
        tokens = (is_of_shape if is_of_shape.sum() >= 2 * _UNLIKE else self._shapes >= 0).nonzero()[:, 0]
        by_use = sorted(tokens[: 2 * _COMMON].tolist(), key=lambda token: len(self.word(token)) < _STEM)
        taken = set(self._token_ids)
        return [token for token in by_use if token not in taken][:_COMMON] or by_use

    def _shares_stem(self, first: int, second: int) -> bool:
        shorter, longer = sorted([self.word(first), self.word(second)], key=len)
        return shorter.isalpha() and len(shorter) > 1 and longer.startswith(shorter[:_STEM])
