"""The wording of automatic labels. docs/features.md says how each kind is chosen and tested."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphs.schema.kinds import KINDS, OWN_TOKENS, Kind
from graphs.schema.tokens import Spelling, is_split, quote, texts_in_context, token_text

if TYPE_CHECKING:
    from graphs.schema.features import FeatureTable

AUTOMATIC = "auto: "  # the mark on every label that no person chose
UNLABELLED = "unlabelled"
NOT_DESCRIBED = "feature"  # the label of a published SAE's feature before a scan
RARE = 12  # firings: with no more, any three tokens hold a telling share
# The last two are in graphs of format 1 and 2.
_SAYS_NOTHING = tuple(AUTOMATIC + words for words in (UNLABELLED, "varied tokens", "rare,"))

# By kind of label. A kind that ends in "like" reads as the one without it, and then says so.
_CLAIMS = {
    "on": "on {tokens}",
    "after": "after {tokens}",
    "before": "before {tokens}",
    "expecting": "expecting {tokens}",
    "pair": "on {token} after {previous}",
    "repeat": "on a repeated token",
    "repeated phrase": "in a repeated phrase",
    "quotes": "inside quotes",
    "brackets": "inside brackets",
    "position": "at positions {0}-{1}",
    "earlier": "up to {0} tokens after {tokens}",
    "promotes": "promotes {tokens} and the like, where they are expected",
}
_EXAMPLE_TOKENS = 3  # before its peak
_SHOWN_TOKENS = 3
_SHOWN_RATIO = 0.2  # of the first token's share
_TELLING_SHARE = 0.25
_STRONG_SHARE = 0.5
_NARROW_SPREAD = 0.22  # of the spread of all positions
_STANDING_OUT = 5.0  # standard deviations. By chance the top few of 50,000 tokens are at about 4


def says_something(label: str) -> bool:
    return label != NOT_DESCRIBED and not label.startswith(_SAYS_NOTHING)


def token_label(kind: Kind, text: str) -> str:
    """Of a token's direction, or of its own part of that. It is true by construction, and so has no score."""
    return f"{(KINDS[kind].whole or kind).word} {quote(text)}"


class Wording:
    """Words the automatic label of one row of a table."""

    def __init__(self, table: "FeatureTable", row: int, spelling: Spelling) -> None:
        self._table = table
        self._row = row
        self._spelling = spelling

    def label(self) -> str:
        """Says where a feature fires, if that passed its test. A neuron also gets what its weights say."""
        table = self._table
        row = self._row
        kind = Kind(table.kind[row])
        if kind in OWN_TOKENS:
            return token_label(kind, token_text(self._spelling(int(table.index[row]))))
        where = self._tested() if table.label_kind[row] else self._untested()
        claims = [*filter(None, [where]), *(self._from_weights() if kind == Kind.NEURON else ())]
        return AUTOMATIC + (", ".join(claims) or self._unlabelled())

    def _tested(self) -> str | None:
        table = self._table
        row = self._row
        if not table.label_passed[row]:
            return None
        kind, like, _ = str(table.label_kind[row]).partition(" like")
        named = self._quoted(table.label_tokens[row].tolist())
        token, previous, *_ = *named, "", ""
        numbers = table.label_numbers[row].tolist()
        claim = _CLAIMS[kind].format(*numbers, tokens=" ".join(named), token=token, previous=previous)
        return f"{claim}{' and the like' if like else ''} (r={table.label_score[row]:.2f})"

    def _untested(self) -> str | None:
        """For features that were described before labels had tests: their commonest tokens, with a share."""
        table = self._table
        row = self._row
        if table.firings[row] <= RARE:
            return None
        on, on_share = self._commonest("on", table.on_tokens[row].tolist(), table.on_shares[row].tolist())
        after, after_share = self._commonest(
            "after", table.after_tokens[row].tolist(), table.after_shares[row].tolist()
        )
        if min(on_share, after_share) >= _STRONG_SHARE:
            return f"{on}, {after}"
        if max(on_share, after_share) >= _TELLING_SHARE:
            return on if on_share >= after_share else after
        if table.position_spread[row] <= _NARROW_SPREAD:
            return f"near position {table.position_mean[row]:.0f}"
        return None

    def _commonest(self, word: str, tokens: Sequence[int], shares: Sequence[float]) -> tuple[str, float]:
        shown = [share for share in shares[:_SHOWN_TOKENS] if share >= _SHOWN_RATIO * shares[0]]
        return f"{word} {' '.join(self._quoted(tokens[: len(shown)]))} {sum(shown):.0%}", sum(shown)

    def _from_weights(self) -> list[str]:
        """Names a neuron's top tokens if they stand out from the vocabulary. Any direction has some."""
        table = self._table
        sides = {
            "driven by": (table.driving_prominence, table.driving_tokens),
            "promotes": (table.promoted_prominence, table.promoted_tokens),
        }
        return [
            f"{verb} {' '.join(self._quoted(tokens[self._row, :_SHOWN_TOKENS].tolist()))}"
            for verb, (scores, tokens) in sides.items()
            if scores[self._row] >= _STANDING_OUT
        ]

    def _unlabelled(self) -> str:
        if not (self._table.example_peak[self._row, :1] >= 0).any():
            return UNLABELLED
        best = self._table.example(self._row, 0, self._spelling)
        return f"{UNLABELLED}, as in {quote(best.around_peak(_EXAMPLE_TOKENS, 0))}"

    def _quoted(self, tokens: Sequence[int]) -> list[str]:
        return [quote(self.text(token)) for token in tokens if token >= 0]

    def text(self, token: int) -> str:
        """A part of a character shows as the character that it belongs to in the feature's examples."""
        if is_split(spelled := self._spelling(token)):
            for example in self._table.example_tokens[self._row].tolist():
                if token in (shown := [other for other in example if other >= 0]):
                    return texts_in_context(list(map(self._spelling, shown)))[shown.index(token)]
        return token_text(spelled)
