"""A model without dictionaries, and what its weights and its frozen attention say."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits import expansion, ngrams
from attribution.analysis.circuits.composition import composition
from attribution.analysis.circuits.factored import FactoredMatrix
from attribution.analysis.circuits.results import (
    Bigram,
    Composition,
    HeadScores,
    LogitPaths,
    OrderLosses,
    ScorePaths,
    SkipTrigrams,
)
from attribution.analysis.circuits.scores import head_scores
from attribution.analysis.circuits.weights import Weights
from attribution.engine.forward import ForwardPass
from attribution.inputs import defaults
from attribution.inputs.prompt_files import Prompts, entries_of
from attribution.inputs.targets import Token
from attribution.models.guard import uses_model
from attribution.models.loading import DeviceMap, ModelSource, load_model
from attribution.models.model import Model, Prompt, unpadded
from attribution.models.torch_settings import own_settings
from attribution.tracing.metrics import token_id
from dictionaries.progress import progress
from graphs import Records
from graphs.schema.names import Head

Heads = str | Sequence[str]


class Circuits:
    """Get one from `Circuits.load`. Matrices act on row vectors, with the norms folded in.

    `distance`, from key to query, matters only in a rotary model. Several heads, earliest first, are a
    virtual head.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights = Weights(model)

    @classmethod
    @own_settings()
    @torch.inference_mode(False)
    def load(
        cls,
        model: ModelSource,
        *,
        revision: str | None = None,
        tokenizer: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: DeviceMap = None,
        bos: bool | None = None,
    ) -> "Circuits":
        """Load a hub name, a folder or a transformers model, with the options of `Tracer.load`."""
        loaded = load_model(
            model,
            revision=revision,
            tokenizer=tokenizer,
            chat_template_kwargs=chat_template_kwargs,
            device=device,
            dtype=dtype,
            device_map=device_map,
            bos=bos,
        )
        return cls(loaded)

    @property
    def is_rotary(self) -> bool:
        """Whether a distance matters."""
        return any(block.attention.is_rotary for block in self._model.transformer.blocks)

    def tokens(self, prompt: Prompt) -> list[str]:
        """The prompt's tokens, with any BOS."""
        return list(map(self.token, self._model.prompt_ids(prompt)))

    def token(self, token_id: int) -> str:
        return self._model.vocabulary.text_of(self._model.vocabulary.checked(token_id))

    @uses_model
    def qk(
        self, head: str, *, distance: int = defaults.DISTANCE, full: bool = False, keys_from: Heads = ()
    ) -> FactoredMatrix:
        """Query x key: between residuals, or with `full` between tokens.

        With `keys_from`, the key side is what those earlier heads read: the K-composed circuit.
        """
        *_, last = self._chain([*(self._names(keys_from) if keys_from else ()), head])
        matrix = self._weights.qk(last, distance)
        from_tokens = self._weights.from_tokens
        matrix = matrix @ self.ov(keys_from).T if keys_from else matrix
        return FactoredMatrix(from_tokens(matrix.left), from_tokens(matrix.right.T).T) if full else matrix

    @uses_model
    def ov(self, heads: Heads, *, full: bool = False) -> FactoredMatrix:
        """A head's OV circuit: from the key's residual to the query's, or with `full` token to logits."""
        matrix, *later = map(self._weights.ov, self._chain(heads))
        for later_head in later:
            matrix = matrix @ later_head
        return self._weights.token_to_logit(matrix) if full else matrix

    @uses_model
    def direct_path(self) -> FactoredMatrix:
        """The direct path, from a token to the logits."""
        return self._weights.direct_path()

    @uses_model
    def virtual_weights(self, writer: str, reader: str) -> FactoredMatrix:
        """From `embedding`, `attention:L[.H]` or `mlp:L`, to a later part.

        That is `query:L[.H]`, `key:L[.H]`, `value:L[.H]`, `mlp:L`, `gate:L` or `unembedding`. Queries and
        keys are before any rotation.
        """
        return self._weights.between(writer, reader)

    @uses_model
    def heads(self, *, distance: int = defaults.DISTANCE, seed: int = 0) -> Records[HeadScores]:
        """Every head's behaviour on repeated random tokens, and its copying and matching scores."""
        return Records(head_scores(self._weights, distance, seed), HeadScores)

    @uses_model
    def composition(
        self, kind: Literal["q", "k", "v"], *, distance: int = defaults.DISTANCE
    ) -> Records[Composition]:
        """The composition scores between every head and every later one, highest first."""
        return Records(composition(self._weights, kind, distance), Composition)

    @uses_model
    def bigrams(self, token: Token | None = None, *, top: int = 10) -> Records[Bigram]:
        """Bigrams by the direct path alone: a token's likeliest successors, or the strongest pairs."""
        return Records(ngrams.bigrams(self._weights, self._spelled(token), top), Bigram)

    @uses_model
    def skip_trigrams(
        self,
        head: str,
        source: Token | None = None,
        *,
        distance: int = defaults.DISTANCE,
        top: int = 10,
        each: int = 5,
    ) -> list[SkipTrigrams]:
        """`each` destinations and outs: of one source token, or of the `top` sources with the strongest."""
        return ngrams.skip_trigrams(
            self._weights, self._head(head), self._spelled(source), distance, top, each
        )

    @uses_model
    def pattern(
        self, prompt: Prompt, heads: Heads, *, value_weighted: bool = False
    ) -> Float[Tensor, "query key"]:
        """A head's attention, or a virtual head's. `value_weighted` scales each key by its value's length."""
        first, *later = chain = self._chain(heads)
        forward = self._pass(prompt, chain[-1].layer + 1)
        pattern = expansion.pattern(forward, first)
        if value_weighted:
            values = forward.block_pass(first.layer).attention.heads.value[first.number]
            pattern = pattern * values.norm(dim=1)
        for head in later:
            pattern = expansion.pattern(forward, head) @ pattern
        return pattern

    @uses_model
    def logit_paths(
        self, prompt: Prompt, target: Token | None = None, *, against: Token | None = None, position: int = -1
    ) -> LogitPaths:
        """One logit, by default the likeliest, as the direct path, heads, virtual heads and the rest."""
        forward = self._pass(prompt)
        vocabulary = self._model.vocabulary
        single = partial(token_id, self._model)
        position = self._model.extent(forward.tokens.tolist()).position(position)
        token = int(forward.probabilities(position).argmax()) if target is None else single(target)
        rival = None if against is None else single(against)
        return expansion.logit_paths(forward, vocabulary, position, token, rival)

    @uses_model
    def score_paths(self, prompt: Prompt, head: str, query: int, key: int) -> ScorePaths:
        """One score as terms between what the embedding and each earlier head and MLP wrote."""
        forward = self._pass(prompt, self._head(head).layer + 1)
        return expansion.score_paths(
            forward, self._model.extent(forward.tokens.tolist()).triple(head, query, key)
        )

    @uses_model
    def order_losses(self, prompts: Prompts, *, orders: int = 3) -> OrderLosses:
        """The loss with paths through at most 0, 1, ... `orders` heads, on a list or a file of prompts."""
        if orders < 0:
            raise ValueError(f"orders is {orders}: ask for zero or more")
        entries = entries_of(prompts, twin_column="")
        if bad := next((entry for entry in entries if entry.problem), None):
            raise ValueError(f"line {bad.line} of {prompts} cannot be used: {bad.problem}")
        if not (sequences := [self._model.prompt_ids(entry.prompt) for entry in entries]):
            raise ValueError("there is no prompt: give one or more")
        totals = []
        with progress("Expanding", len(sequences), unit="prompts") as bar:
            for ids in sequences:
                forward = self._pass(unpadded(ids))
                totals.append(expansion.order_losses(forward, min(orders, self._model.n_layers)))
                bar.update()
        n_tokens = sum(len(ids) - 1 for ids in sequences)
        *by_order, whole = (torch.stack(totals).sum(0) / n_tokens).tolist()
        return OrderLosses(n_tokens, math.log(self._model.vocabulary.size), by_order, whole)

    def _pass(self, prompt: Prompt, n_blocks: int | None = None) -> ForwardPass:
        return ForwardPass(self._model.transformer, self._model.prompt_ids(prompt), n_blocks=n_blocks)

    def _head(self, name: str) -> Head:
        return self._model.extent().head(name)

    def _names(self, heads: Heads) -> Sequence[str]:
        return heads.split(",") if isinstance(heads, str) else heads

    def _chain(self, heads: Heads) -> list[Head]:
        chain = list(map(self._head, self._names(heads)))
        if not chain or sorted({head.layer for head in chain}) != [head.layer for head in chain]:
            raise ValueError(
                f"heads {heads} do not follow one another: give each in a later layer than the last"
            )
        return chain

    def _spelled(self, token: Token | None) -> int | None:
        if token is None:
            return None
        if (token := self._model.vocabulary.single(token)) >= self._model.n_tokens:
            raise ValueError(f"token id {token} is only padding: choose one below {self._model.n_tokens}")
        return token
