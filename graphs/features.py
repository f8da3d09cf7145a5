"""What features fire on and write, as a graph carries it, and the automatic labels that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphs.tokens import quote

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
class Feature:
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

    @classmethod
    def joined(cls, tables: Sequence["FeatureTable"]) -> "FeatureTable":
        none: list[Any] = [np.empty(0, np.int32)]
        return cls(
            *(np.concatenate([getattr(t, field.name) for t in tables] or none) for field in fields(cls))
        )

    def __getitem__(self, rows: Ints) -> "FeatureTable":
        return FeatureTable(*(column[rows] for column in vars(self).values()))

    def tokens(self) -> list[int]:
        """All that it mentions."""
        columns = (column.ravel() for name, column in vars(self).items() if name.endswith("_tokens"))
        return [token for token in np.unique(np.concatenate(list(columns))).tolist() if token >= 0]

    def automatic_label(self, i: int, quoted: Spell) -> str:
        """By the token that it fires on or the one before, else by position, else by what it promotes."""
        if (firings := int(self.firings[i])) <= _RARE:
            return f"{AUTOMATIC}rare, fired {'once' if firings == 1 else f'{firings} times'}"
        on, on_share = _commonest(self.on_tokens[i], self.on_shares[i], quoted)
        after, after_share = _commonest(self.after_tokens[i], self.after_shares[i], quoted)
        if min(on_share, after_share) >= _STRONG_SHARE:
            return f"{AUTOMATIC}on {on}, after {after}"
        if max(on_share, after_share) >= _TELLING_SHARE:
            return f"{AUTOMATIC}on {on}" if on_share >= after_share else f"{AUTOMATIC}after {after}"
        if self.position_spread[i] <= _NARROW_SPREAD:
            return f"{AUTOMATIC}near position {self.position_mean[i]:.0f}"
        promoted = " ".join(map(quoted, self.promoted_tokens[i, :_SHOWN_TOKENS].tolist()))
        return f"{AUTOMATIC}varied tokens, promotes {promoted}"

    def feature(self, i: int, spell: Spell) -> Feature:
        def valued(tokens: Ints, values: Floats) -> list[TokenValue]:
            pairs = zip(tokens[i].tolist(), values[i].tolist(), strict=True)
            return [TokenValue(spell(token), token, value) for token, value in pairs if token >= 0]

        automatic = self.automatic_label(i, lambda token: quote(spell(token)))
        return Feature(
            name=f"L{self.layer[i]}:f{self.index[i]}",
            label=str(self.label[i]) or automatic,
            automatic_label=automatic,
            firings=int(self.firings[i]),
            density=float(self.density[i]),
            fires_on=valued(self.on_tokens, self.on_shares),
            fires_after=valued(self.after_tokens, self.after_shares),
            promotes=valued(self.promoted_tokens, self.promoted_logits),
            suppresses=valued(self.suppressed_tokens, self.suppressed_logits),
            examples=[self._example(i, j, spell) for j in np.flatnonzero(self.example_peak[i] >= 0).tolist()],
        )

    def relevance(self, text: str, tokens: Sequence[int]) -> Floats:
        """To a search for `text`, which `tokens` match. A user's label counts most, a logit least."""
        if not text:
            return (self.label != "") + self.density * self.on_shares[:, 0] ** 4
        on, after = (
            (shares * (shares >= _MATCHING_SHARE) * np.isin(own, tokens)).sum(1)
            for own, shares in ((self.on_tokens, self.on_shares), (self.after_tokens, self.after_shares))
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


def _commonest(tokens: Ints, shares: Floats, quoted: Spell) -> tuple[str, float]:
    """The first few tokens with their joint share, as text, and that share."""
    sizes = shares[:_SHOWN_TOKENS].tolist()
    sizes = [size for size in sizes if size >= _SHOWN_RATIO * sizes[0]]
    words = " ".join(map(quoted, tokens[: len(sizes)].tolist()))
    return f"{words} {sum(sizes):.0%}", sum(sizes)
