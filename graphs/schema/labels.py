"""The wording of automatic labels. docs/reference/features.md says how each kind is chosen and tested."""

import re
from collections.abc import Sequence

import numpy as np

from graphs.schema.features import RARE, Feature, FeatureTable, Floats, HeadShare, Ints, LabelTest, TokenValue
from graphs.schema.kinds import KINDS, OWN_TOKENS, Kind
from graphs.schema.tokens import Spelling, is_split, quote, texts_in_context, token_text

AUTOMATIC = "auto: "  # the mark on every label that no person chose
UNLABELLED = "unlabelled"
NOT_DESCRIBED = "feature"  # the label of a published SAE's feature before a scan
_NO_TOKEN = "no token stands out"  # of a neuron that has not been scanned
_SAYS_NOTHING = tuple(AUTOMATIC + words for words in (UNLABELLED, _NO_TOKEN))
_UNTESTED = re.compile(rf"{AUTOMATIC}((on|after) .* \d+%|near position \d+|(varied tokens|rare),.*)")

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
    "one position": "at position {0}",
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
    return not (is_untested(label) or label.startswith(_SAYS_NOTHING))


def is_untested(label: str) -> bool:
    """Whether it is of a feature that has no description, or one from before labels had tests."""
    return label == NOT_DESCRIBED or bool(_UNTESTED.fullmatch(label))


def token_label(kind: Kind, text: str) -> str:
    """Of a token's direction, or of its own part of that. It is true by construction, and so has no score."""
    return f"{(KINDS[kind].whole or kind).word} {quote(text)}"


def in_place_of(label: str, twin: str) -> str:
    """Of a component that stands for one token in a prompt, and for another in its twin."""
    return (
        label if label == twin else f"{label} in place of {twin.removeprefix('on ').removeprefix('after ')}"
    )


class Wording:
    """Puts one row of a table into words: its automatic label, or its whole card."""

    def __init__(self, table: FeatureTable, row: int, spelling: Spelling) -> None:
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
        if claims and (heads := self._heads()):
            by = f"head {heads[0].head}" + " and others" * (heads[0].share < _STRONG_SHARE)
            return f"{AUTOMATIC}fed by {by} from a source that is {claims[0]}"
        return AUTOMATIC + (", ".join(claims) or self._unlabelled())

    def feature(self) -> Feature:
        table = self._table
        i = self._row

        def valued(tokens: Ints, values: Floats) -> list[TokenValue]:
            pairs = zip(tokens[i].tolist(), values[i].tolist(), strict=True)
            return [TokenValue(self._text(token), token, value) for token, value in pairs if token >= 0]

        automatic = self.label()
        examples = np.flatnonzero(table.example_peak[i] >= 0).tolist()
        test = None
        if kind := str(table.label_kind[i]):
            test = LabelTest(kind, float(table.label_score[i]), bool(table.label_passed[i]), self._claim())
        return Feature(
            name=table.name(i),
            label=str(table.label[i]) or automatic,
            automatic_label=automatic,
            firings=int(table.firings[i]),
            density=float(table.density[i]),
            fires_on=valued(table.on_tokens, table.on_shares),
            fires_after=valued(table.after_tokens, table.after_shares),
            promotes=valued(table.promoted_tokens, table.promoted_logits),
            suppresses=valued(table.suppressed_tokens, table.suppressed_logits),
            examples=[table.example(i, j, self._spelling) for j in examples],
            driven_by=valued(table.driving_tokens, table.driving_scores),
            related=valued(table.related_tokens, table.related_values),
            test=test,
            arrives_at=valued(table.destination_tokens, table.destination_shares),
            heads=self._heads(),
        )

    def _heads(self) -> list[HeadShare]:
        """Those that carry a multi-token feature, by their shares."""
        table = self._table
        weights = table.head_weights[self._row].tolist()
        shares = table.head_shares[self._row].tolist()
        heads = (f"{table.layer[self._row]}.{number}" for number in range(len(shares)))
        found = list(map(HeadShare, heads, weights, shares)) if any(shares) else []
        return sorted(found, key=lambda head: -head.share)

    def _tested(self) -> str | None:
        score = self._table.label_score[self._row]
        return f"{self._claim()} (r={score:.2f})" if self._table.label_passed[self._row] else None

    def _claim(self) -> str:
        table = self._table
        row = self._row
        kind, like, _ = str(table.label_kind[row]).partition(" like")
        named = self._quoted(table.label_tokens[row].tolist())
        token, previous, *_ = *named, "", ""
        numbers = table.label_numbers[row].tolist()
        if kind == "position" and numbers[0] == numbers[1]:
            kind = "one position"
        claim = _CLAIMS[kind].format(*numbers, tokens=" ".join(named), token=token, previous=previous)
        return f"{claim}{' and the like' if like else ''}"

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
            return _NO_TOKEN if self._table.kind[self._row] == Kind.NEURON else UNLABELLED
        best = self._table.example(self._row, 0, self._spelling, _EXAMPLE_TOKENS)
        where = "from a source " if self._heads() else ""
        return f"{UNLABELLED}, {where}as in {quote(best.around_peak(_EXAMPLE_TOKENS, 0))}"

    def _quoted(self, tokens: Sequence[int]) -> list[str]:
        return [quote(self._text(token)) for token in tokens if token >= 0]

    def _text(self, token: int) -> str:
        """A part of a character shows as the character that it belongs to in the feature's examples."""
        if is_split(spelled := self._spelling(token)):
            for example in self._table.example_tokens[self._row].tolist():
                if token in (shown := [other for other in example if other >= 0]):
                    return texts_in_context(list(map(self._spelling, shown)))[shown.index(token)]
        return token_text(spelled)
