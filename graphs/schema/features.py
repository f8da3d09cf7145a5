"""What features and neurons fire on and write, and the automatic labels that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.tokens import quote

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]
Spell = Callable[[int], str]

AUTOMATIC = "auto: "  # the mark on every label that no person chose
_SHOWN_TOKENS = 3
_SHOWN_RATIO = 0.2  # of the first token's share
_TELLING_SHARE = 0.25
_STRONG_SHARE = 0.5
_NARROW_SPREAD = 0.22  # of the spread of all positions
_RARE = 12  # firings: with no more, any three tokens hold a telling share
_MATCHING_SHARE = 0.02
_STANDING_OUT = 5.0  # standard deviations. By chance the top few of 50,000 tokens are at about 4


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


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """One row a feature. A token of -1 is an empty place. docs/file-formats.md describes each column."""

    layer: Ints
    index: Ints
    label: NDArray[np.str_]  # the user's, or empty
    firings: Ints
    density: Floats
    position_mean: Floats
    position_spread: Floats
    on_tokens: Ints
    on_shares: Floats
    after_tokens: Ints
    after_shares: Floats
    promoted_tokens: Ints
    promoted_logits: Floats
    suppressed_tokens: Ints
    suppressed_logits: Floats
    example_tokens: Ints
    example_activations: Floats
    example_peak: Ints
    example_quantile: Floats
    example_focus: NDArray[np.bool_]
    kind: Ints
    driving_tokens: Ints
    driving_scores: Floats
    driving_prominence: Floats
    promoted_prominence: Floats

    @classmethod
    def of_features(cls, **columns: Any) -> "FeatureTable":
        """A table of dictionary features, which have nothing in the columns that only neurons fill."""
        n = len(columns["layer"])
        return cls(
            **columns,
            kind=np.full(n, Kind.FEATURE, np.int8),
            driving_tokens=np.empty((n, 0), np.int32),
            driving_scores=np.empty((n, 0), np.float32),
            driving_prominence=np.zeros(n, np.float32),
            promoted_prominence=np.zeros(n, np.float32),
        )

    @classmethod
    def joined(cls, tables: Sequence["FeatureTable"]) -> "FeatureTable":
        none: list[Any] = [np.empty(0, np.int32)]
        return cls(
            *(np.concatenate([getattr(t, column.name) for t in tables] or none) for column in fields(cls))
        )

    def __getitem__(self, rows: Ints) -> "FeatureTable":
        return FeatureTable(*(column[rows] for column in vars(self).values()))

    def name(self, i: int) -> str:
        """Such as `L5:f732` or `L2:n1331`."""
        node = NodeName(Kind(self.kind[i]), int(self.layer[i]), index=int(self.index[i]))
        return str(node).partition("@")[0]

    def tokens(self) -> list[int]:
        """The ids of all the tokens that it mentions."""
        columns = (column.ravel() for name, column in vars(self).items() if name.endswith("_tokens"))
        ids = np.sort(np.concatenate(list(columns)))  # several times faster than `np.unique`
        return ids[(ids >= 0) & (np.diff(ids, prepend=-1) > 0)].tolist()

    def automatic_label(self, i: int, quoted: Spell) -> str:
        """Labels a feature by where it fires, or else by its weights. A neuron gets both."""
        firings = int(self.firings[i])
        where = self._where_it_fires(i, quoted) if firings > _RARE else None
        if int(self.kind[i]) == Kind.NEURON:
            claims = [*filter(None, [where]), *self._what_its_weights_say(i, quoted)]
            return AUTOMATIC + (", ".join(claims) or "no token stands out")
        if where:
            return AUTOMATIC + where
        if firings <= _RARE:
            return f"{AUTOMATIC}rare, fired {'once' if firings == 1 else f'{firings} times'}"
        promoted = " ".join(map(quoted, self.promoted_tokens[i, :_SHOWN_TOKENS].tolist()))
        return f"{AUTOMATIC}varied tokens, promotes {promoted}"

    def _where_it_fires(self, i: int, quoted: Spell) -> str | None:
        n_on, on_share = _commonest(self.on_shares[i])
        n_after, after_share = _commonest(self.after_shares[i])

        def listed(word: str, tokens: Ints, count: int, share: float) -> str:
            return f"{word} {' '.join(map(quoted, tokens[i, :count].tolist()))} {share:.0%}"

        on = "on", self.on_tokens, n_on, on_share
        after = "after", self.after_tokens, n_after, after_share
        if min(on_share, after_share) >= _STRONG_SHARE:
            return f"{listed(*on)}, {listed(*after)}"
        if max(on_share, after_share) >= _TELLING_SHARE:
            return listed(*(on if on_share >= after_share else after))
        if self.position_spread[i] <= _NARROW_SPREAD:
            return f"near position {self.position_mean[i]:.0f}"
        return None

    def _what_its_weights_say(self, i: int, quoted: Spell) -> list[str]:
        """Names a neuron's top tokens if they stand out from the vocabulary. Any direction has some."""
        sides = {
            "driven by": (self.driving_prominence[i], self.driving_tokens[i]),
            "promotes": (self.promoted_prominence[i], self.promoted_tokens[i]),
        }
        return [
            f"{verb} {' '.join(map(quoted, tokens[:_SHOWN_TOKENS].tolist()))}"
            for verb, (score, tokens) in sides.items()
            if score >= _STANDING_OUT
        ]

    def feature(self, i: int, spell: Spell) -> Feature:
        def valued(tokens: Ints, values: Floats) -> list[TokenValue]:
            pairs = zip(tokens[i].tolist(), values[i].tolist(), strict=True)
            return [TokenValue(spell(token), token, value) for token, value in pairs if token >= 0]

        automatic = self.automatic_label(i, lambda token: quote(spell(token)))
        return Feature(
            name=self.name(i),
            label=str(self.label[i]) or automatic,
            automatic_label=automatic,
            firings=int(self.firings[i]),
            density=float(self.density[i]),
            fires_on=valued(self.on_tokens, self.on_shares),
            fires_after=valued(self.after_tokens, self.after_shares),
            promotes=valued(self.promoted_tokens, self.promoted_logits),
            suppresses=valued(self.suppressed_tokens, self.suppressed_logits),
            examples=[self._example(i, j, spell) for j in np.flatnonzero(self.example_peak[i] >= 0).tolist()],
            driven_by=valued(self.driving_tokens, self.driving_scores),
        )

    def relevance(self, text: str, tokens: Sequence[int]) -> Floats:
        """To a search for `text`, which `tokens` match. A user's label counts most, a logit least."""
        if not text:
            return (self.label != "") + self.density * self.on_shares[:, 0] ** 4
        on, after = (
            (shares * (shares >= _MATCHING_SHARE) * np.isin(ids, tokens)).sum(1)
            for ids, shares in ((self.on_tokens, self.on_shares), (self.after_tokens, self.after_shares))
        )
        labelled = np.array(
            [text.casefold() in label.casefold() for label in self.label.tolist()], dtype=bool
        )
        trust = self.firings / (self.firings + _RARE)
        return 3.0 * labelled + trust * (on + after + 0.01 * np.isin(self.promoted_tokens, tokens).sum(1))

    def _example(self, i: int, j: int, spell: Spell) -> Example:
        shown = self.example_tokens[i, j] >= 0
        return Example(
            tokens=[spell(token) for token in self.example_tokens[i, j, shown].tolist()],
            activations=self.example_activations[i, j, shown].tolist(),
            peak=int(shown[: self.example_peak[i, j]].sum()),
            quantile=float(self.example_quantile[i, j]),
            focus=bool(self.example_focus[i, j]),
        )


def _commonest(shares: Floats) -> tuple[int, float]:
    """How many of the first tokens a label names, and their joint share."""
    sizes = shares.tolist()[:_SHOWN_TOKENS]
    sizes = [size for size in sizes if size >= _SHOWN_RATIO * sizes[0]]
    return len(sizes), sum(sizes)
