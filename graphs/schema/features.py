"""What features and neurons fire on and write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import OWN_TOKENS, Kind
from graphs.schema.names import NodeName, Unit
from graphs.schema.tokens import Spelling, is_split, split_characters, token_text

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

RARE = 12  # firings: with no more, any three tokens hold a telling share
_MATCHING_SHARE = 0.02
_LEAST_SCORE = 0.05  # so that a list has features even where no label passed


@dataclass(frozen=True)
class TokenValue:
    token: str
    token_id: int
    value: float


@dataclass(frozen=True)
class Example:
    tokens: list[str]
    activations: list[float]  # one for each token
    peak: int  # the token that the example was chosen for
    quantile: float  # of that activation, among the feature's nonzero ones; 1 for a top example
    focus: bool  # it is from a context that was sampled around a focus prompt's token
    # The tokens as they are shown. Where several make one character, the strongest has the text of all.
    texts: list[str] = field(default_factory=list)

    def around_peak(self, before: int, after: int) -> str:
        """The text of that many tokens on each side of the peak, which is in brackets."""
        texts = self.texts or self.tokens
        start = texts[max(0, self.peak - before) : self.peak]
        end = texts[self.peak + 1 : self.peak + 1 + after]
        return "".join([*start, f"[{texts[self.peak]}]", *end])


@dataclass(frozen=True)
class LabelTest:
    """How the best automatic label did on text that played no part in choosing it."""

    kind: str  # of claim, such as `on`, `after like`, `pair` or `position`
    score: float  # the correlation between where the claim holds and the feature's activation
    passed: bool
    claim: str = ""  # in words


@dataclass(frozen=True)
class HeadShare:
    """One head's part in carrying a multi-token feature."""

    head: str
    weight: float  # in the feature's mix
    share: float  # of the summed squares of weight x attention x activation


@dataclass(frozen=True)
class Feature(ShownAsTables):
    name: str  # such as L5:f732
    label: str  # the user's if there is one, and otherwise the automatic one
    automatic_label: str
    firings: int  # in the text that it was described from
    density: float  # the share of tokens that it fires on
    fires_on: list[TokenValue]  # with their shares of its summed activation
    fires_after: list[TokenValue]  # the same for the token before
    promotes: list[TokenValue]  # with what its unit decoder adds to their logits, less the mean logit
    suppresses: list[TokenValue]
    examples: list[Example]
    # For a neuron: the tokens whose embeddings its input weights read most, in standard deviations.
    driven_by: list[TokenValue] = field(default_factory=list)
    # For a class: the tokens that have it most. For a token with no classes: like tokens, with their cosines.
    related: list[TokenValue] = field(default_factory=list)
    test: LabelTest | None = None  # of the automatic label, if it had one
    # A multi-token feature fires at a source token. These are its destination tokens, and its heads by size.
    arrives_at: list[TokenValue] = field(default_factory=list)
    heads: list[HeadShare] = field(default_factory=list)
    kind: str = "feature"  # as a node's


def _column(dtype: type, n_axes: int = 1, blank: int | str = 0) -> dict[str, Any]:
    """Describes a column of `FeatureTable`, with what fills its empty places."""
    return {"dtype": dtype, "n_axes": n_axes, "blank": blank}


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """One row a feature. A token of -1 is an empty place.

    docs/reference/file-formats.md describes each column.
    """

    kind: Ints = field(metadata=_column(np.int8))
    layer: Ints = field(metadata=_column(np.int32))
    index: Ints = field(metadata=_column(np.int32))
    label: NDArray[np.str_] = field(metadata=_column(np.str_, blank=""))  # the user's
    firings: Ints = field(metadata=_column(np.int32))
    density: Floats = field(metadata=_column(np.float32))
    position_mean: Floats = field(metadata=_column(np.float32))
    position_spread: Floats = field(metadata=_column(np.float32))
    on_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    on_shares: Floats = field(metadata=_column(np.float32, 2))
    after_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    after_shares: Floats = field(metadata=_column(np.float32, 2))
    promoted_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    promoted_logits: Floats = field(metadata=_column(np.float32, 2))
    suppressed_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    suppressed_logits: Floats = field(metadata=_column(np.float32, 2))
    example_tokens: Ints = field(metadata=_column(np.int32, 3, -1))
    example_activations: Floats = field(metadata=_column(np.float32, 3))
    example_peak: Ints = field(metadata=_column(np.int32, 2, -1))
    example_quantile: Floats = field(metadata=_column(np.float32, 2))
    example_focus: NDArray[np.bool_] = field(metadata=_column(np.bool_, 2))
    driving_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    driving_scores: Floats = field(metadata=_column(np.float32, 2))
    driving_prominence: Floats = field(metadata=_column(np.float32))
    promoted_prominence: Floats = field(metadata=_column(np.float32))
    related_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    related_values: Floats = field(metadata=_column(np.float32, 2))
    label_kind: NDArray[np.str_] = field(metadata=_column(np.str_, blank=""))  # empty if no label was tested
    label_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    label_numbers: Ints = field(metadata=_column(np.int32, 2))
    label_score: Floats = field(metadata=_column(np.float32))
    label_passed: NDArray[np.bool_] = field(metadata=_column(np.bool_))
    destination_tokens: Ints = field(metadata=_column(np.int32, 2, -1))
    destination_shares: Floats = field(metadata=_column(np.float32, 2))
    head_weights: Floats = field(metadata=_column(np.float32, 2))
    head_shares: Floats = field(metadata=_column(np.float32, 2))
    # The automatic label that an older file gave its components, where today's words would differ.
    old_label: NDArray[np.str_] = field(metadata=_column(np.str_, blank=""))

    @classmethod
    def of(cls, kind: Kind | Ints, **columns: Any) -> "FeatureTable":
        """A table with these columns. The others are left blank."""
        n = len(columns["index"])
        columns["kind"] = np.full(n, kind, np.int8)
        for column in fields(cls):
            if column.name not in columns:
                shape = (n, 0, 0)[: column.metadata["n_axes"]]
                columns[column.name] = np.full(shape, column.metadata["blank"], column.metadata["dtype"])
        return cls(**columns)

    @classmethod
    def joined(cls, tables: Sequence["FeatureTable"]) -> "FeatureTable":
        """The tables end to end. Each column is as wide as its widest."""
        if not tables:
            return cls.of(Kind.FEATURE, index=np.empty(0, np.int32))
        return cls(
            *(
                _stacked([getattr(table, column.name) for table in tables], column.metadata["blank"])
                for column in fields(cls)
            )
        )

    def __getitem__(self, rows: Ints) -> "FeatureTable":
        return FeatureTable(*(column[rows] for column in vars(self).values()))

    def name(self, i: int) -> str:
        """Such as `L5:f732` or `L2:n1331`."""
        return NodeName(Kind(self.kind[i]), int(self.layer[i]), index=int(self.index[i])).unit

    def rows(self) -> dict[Unit, int]:
        units = zip(map(Kind, self.kind.tolist()), self.layer.tolist(), self.index.tolist(), strict=True)
        return {unit: row for row, unit in enumerate(units)}

    def labelled(self, labels: Mapping[Unit, str]) -> "FeatureTable":
        """The table with these labels. A feature that it lacks gets a row that has nothing else."""
        kind, layer, index = np.array(sorted(labels.keys() - self.rows().keys()), np.int32).reshape(-1, 3).T
        table = self.joined([self, self.of(kind, layer=layer, index=index)])
        texts = [labels.get(unit, str(table.label[row])) for unit, row in table.rows().items()]
        return replace(table, label=np.array(texts, dtype=np.str_))

    def tokens(self) -> list[int]:
        """The ids of all the tokens that it mentions."""
        columns = (column.ravel() for name, column in vars(self).items() if name.endswith("_tokens"))
        named = self.index[np.isin(self.kind, OWN_TOKENS)]
        ids = np.sort(np.concatenate([named, *columns]))  # several times faster than `np.unique`
        return ids[(ids >= 0) & (np.diff(ids, prepend=-1) > 0)].tolist()

    def relevance(self, text: str, tokens: Sequence[int]) -> Floats:
        """To a search for `text`, which `tokens` match. A user's label counts most, a logit least."""
        if not text:
            tested = self.label_score.clip(min=_LEAST_SCORE) * np.where(self.label_passed, 1.0, 0.5)
            readable = np.where(self.label_kind == "", self.on_shares[:, :1].sum(1), tested)
            return (self.label != "") + self.density * readable**4
        on, after = (
            (shares * (shares >= _MATCHING_SHARE) * np.isin(ids, tokens)).sum(1)
            for ids, shares in ((self.on_tokens, self.on_shares), (self.after_tokens, self.after_shares))
        )
        labelled = np.array(
            [text.casefold() in label.casefold() for label in self.label.tolist()], dtype=bool
        )
        trust = self.firings / (self.firings + RARE)
        member = (self.related_values * np.isin(self.related_tokens, tokens)).max(1, initial=0)
        promotes = np.isin(self.promoted_tokens, tokens).sum(1)
        return 3.0 * labelled + member + trust * (on + after + 0.01 * promotes)

    def example(self, i: int, j: int, spelling: Spelling, before: int | None = None) -> Example:
        """A feature's `j`th example. With `before`, it may have only the peak and so many tokens before."""
        tokens = self.example_tokens[i, j].tolist()
        at_peak = int(self.example_peak[i, j])
        shown = [place for place, token in enumerate(tokens) if token >= 0]
        near = [] if before is None else [place for place in shown if at_peak - before <= place <= at_peak]
        if (
            near and b"".join(spelling(tokens[place]) for place in near).isascii()
        ):  # or a character could be cut
            shown = near
        spelled = [spelling(tokens[place]) for place in shown]
        activations = self.example_activations[i, j, shown].tolist()
        peak = sum(place < at_peak for place in shown)
        texts = list(map(token_text, spelled))
        if not b"".join(spelled).isascii() and any(map(is_split, spelled)):
            inside = {owner for _, owners in split_characters(spelled) for owner in owners[1:]}
            for start, stop in pairwise(cut for cut in range(len(spelled) + 1) if cut not in inside):
                strongest = max(range(start, stop), key=lambda k: (k == peak, abs(activations[k])))
                texts[start:stop] = [""] * (stop - start)
                texts[strongest] = token_text(b"".join(spelled[start:stop]))
        return Example(
            tokens=list(map(token_text, spelled)),
            activations=activations,
            peak=peak,
            quantile=float(self.example_quantile[i, j]),
            focus=bool(self.example_focus[i, j]),
            texts=texts,
        )


def _stacked(parts: Sequence[NDArray[Any]], blank: int | str) -> NDArray[Any]:
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return np.concatenate(parts)
    result = np.full((sum(map(len, parts)), *np.max(list(shapes), axis=0)), blank, parts[0].dtype)
    start = 0
    for part in parts:
        result[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return result
