"""The words for a component. docs/reference/features.md says how each automatic label is chosen and tested.

A *label* is what reports print beside a name. A *clause* reads on from "a query that is". A *caption* is
short enough for a node of the page.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from graphs.schema.features import RARE, Feature, FeatureTable, Floats, HeadShare, Ints, LabelTest, TokenValue
from graphs.schema.kinds import BY_EXAMPLES, OWN_TOKENS, TELLING, Kind
from graphs.schema.names import Head, NodeName
from graphs.schema.tokens import Spelling, Token, is_split, printable, quote, texts_in_context, token_text

Form = Literal["label", "clause", "caption"]

AUTOMATIC = "auto: "  # the mark on every label that no person chose
NOT_DESCRIBED = "feature"  # the label of a published SAE's feature before a scan

# By kind: the label where its token is known, and where it stands for any token, as in a task.
_LABELS = {
    Kind.TOKEN: ("{token}", "the token's embedding"),
    Kind.POSITION: ("position", "the position"),
    Kind.POSITION_FEATURE: ("at position {position}", "the position"),
    Kind.ON: ("on {token}", "on the token"),
    Kind.ON_TOKEN: ("on {token}", "the token's own part of on"),
    Kind.AFTER: ("after {token}", "after the token before"),
    Kind.AFTER_TOKEN: ("after {token}", "the token's own part of after"),
    Kind.SAYS: ("says {token}", "a copy of an earlier token"),
    Kind.HEAD: ("head {head} from {token}{roles}", "head {head}{roles}"),
    Kind.HEAD_KEY: ("head {head} from {token}{roles}",),
    Kind.MLP: ("MLP {layer} on {token}", "MLP {layer}"),
    Kind.MLP_REST: ("rest of MLP {layer} on {token}",),
    Kind.EXPERT: ("expert {index} of layer {layer} on {token}", "expert {index} of layer {layer}"),
    Kind.EXPERT_REST: ("rest of expert {index} of layer {layer} on {token}",),
    Kind.DISTANCE: ("the distance",),
    Kind.ATTN_REST: ("weaker features of attention {layer}",),
    Kind.SKIP: ("skip term of MLP {layer}",),
    Kind.REST: ("all other features",),
    Kind.SOURCE: ("from {index} {token}",),
    Kind.SOURCE_POSITIONS: ("from the positions",),
    Kind.SOURCE_REST: ("from all other tokens",),
    Kind.PROJECTION: ("your direction {index}",),
    Kind.PROJECTION_REST: ("the rest of the stream",),
    Kind.LOGIT: ("{token}",),
    Kind.QUERY: ("query side of the score",),
    Kind.KEY: ("key side of the score",),
    Kind.METRIC: ("{metric}",),
}
# How a clause says that a component stands for a token.
OF_TOKENS = {Kind.TOKEN: "on", Kind.ON: "on", Kind.AFTER: "after", Kind.SAYS: "carrying a copy of"}
_CAPTIONS = {
    Kind.HEAD: ("{head} ← {token}", "{head}"),
    Kind.HEAD_KEY: ("{head} ← {token}",),
    Kind.TOKEN: ("{token}", "embedding"),
    Kind.ON_TOKEN: ("on {token}", "own part of on"),
    Kind.AFTER_TOKEN: ("after {token}", "own part of after"),
    Kind.EXPERT: ("expert {index}",),
    Kind.EXPERT_REST: ("rest of expert {index}",),
    Kind.SOURCE: ("{index} {token}",),
    Kind.SOURCE_POSITIONS: ("positions",),
    Kind.ATTN_ERROR: ("error",),
    Kind.MLP_ERROR: ("error",),
}

# By a feature's kind of claim.
_NAMING_TOKENS = ("on", "after", "before", "expecting")
_CLAIMS = {
    **{word: f"{word} {{tokens}}" for word in _NAMING_TOKENS},
    **{f"{word} like": f"{word} {{tokens}} {{like}}" for word in _NAMING_TOKENS},
    "pair": "on {token} after {previous}",
    "repeat": "on a repeated token",
    "repeated phrase": "in a repeated phrase",
    "quotes": "inside quotes",
    "brackets": "inside brackets",
    "position": "at positions {0}-{1}",
    "one position": "at position {0}",
    "earlier": "up to {0} tokens after {tokens}",
    "promotes": "{promotes} {tokens} {like}, where they are expected",
}
_EXAMPLE_TOKENS = 3  # before its peak
_SHOWN_TOKENS = 3
_SHOWN_RATIO = 0.2  # of the first token's share
_TELLING_SHARE = 0.25
_STRONG_SHARE = 0.5
_NARROW_SPREAD = 0.22  # of the spread of all positions
_STANDING_OUT = 5.0  # standard deviations. By chance the top few of 50,000 tokens are at about 4


class Description:
    """One row of a table of features, in words: its label, or its whole card."""

    def __init__(self, table: FeatureTable, row: int, spelling: Spelling) -> None:
        self._table = table
        self._row = row
        self._spelling = spelling

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has its own row alone, and not the whole dictionary's table."""
        table = self._table[np.array([self._row])]
        spellings = {token: self._spelling(token) for token in table.tokens()}
        return Description, (table, 0, spellings.__getitem__)

    @property
    def given(self) -> str:
        """The user's label, if there is one."""
        return printable(str(self._table.label[self._row]))

    @cached_property
    def automatic(self) -> str:
        """The automatic label without its mark, as a graph's components have it."""
        return str(self._table.old_label[self._row]) or self.claims("label") or self.unlabelled()

    @property
    def is_untested(self) -> bool:
        """Whether all that it claims is from before labels had tests."""
        if self._table.label_kind[self._row] or self._from_weights("label"):
            return False
        return bool(self._table.old_label[self._row] or self._untested())

    def claims(self, form: Form) -> str:
        """Where a feature fires, if that passed its test. A neuron also gets what its weights say."""
        where = self._tested(form) if self._table.label_kind[self._row] else self._untested()
        claims = [*filter(None, [where]), *self._from_weights(form)]
        if claims and (heads := self._heads()):
            by = f"head {heads[0].head}" + " and others" * (heads[0].share < _STRONG_SHARE)
            return f"fed by {by} from a source that is {claims[0]}"
        return ", ".join(claims)

    def unlabelled(self) -> str:
        """What is said where there are no claims."""
        if not (self._table.example_peak[self._row, :1] >= 0).any():
            return "no token stands out" if self._table.kind[self._row] == Kind.NEURON else "unlabelled"
        best = self._table.example(self._row, 0, self._spelling, _EXAMPLE_TOKENS)
        where = "from a source " if self._heads() else ""
        return f"unlabelled, {where}as in {quote(best.around_peak(_EXAMPLE_TOKENS, 0))}"

    def feature(self) -> Feature:
        table = self._table
        i = self._row

        def valued(tokens: Ints, values: Floats) -> list[TokenValue]:
            pairs = zip(tokens[i].tolist(), values[i].tolist(), strict=True)
            return [TokenValue(self._text(token), token, value) for token, value in pairs if token >= 0]

        kind = Kind(table.kind[i])
        automatic = AUTOMATIC + (self.claims("label") or self.unlabelled())
        if kind in OWN_TOKENS:  # true by construction, and so with no mark and no score
            token = Token(int(table.index[i]), token_text(self._spelling(int(table.index[i]))))
            automatic = label(Facts(NodeName(kind), token))
        examples = np.flatnonzero(table.example_peak[i] >= 0).tolist()
        test = None
        if claim := str(table.label_kind[i]):
            score = float(table.label_score[i])
            test = LabelTest(claim, score, bool(table.label_passed[i]), self._claim("label"))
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
            kind=kind.word,
        )

    def _heads(self) -> list[HeadShare]:
        """Those that carry a multi-token feature, by their shares."""
        table = self._table
        weights = table.head_weights[self._row].tolist()
        shares = table.head_shares[self._row].tolist()
        heads = (f"{table.layer[self._row]}.{number}" for number in range(len(shares)))
        found = list(map(HeadShare, heads, weights, shares)) if any(shares) else []
        return sorted(found, key=lambda head: -head.share)

    def _tested(self, form: Form) -> str | None:
        score = f" (r={self._table.label_score[self._row]:.2f})" if form == "label" else ""
        return self._claim(form) + score if self._table.label_passed[self._row] else None

    def _claim(self, form: Form) -> str:
        table = self._table
        row = self._row
        kind = str(table.label_kind[row])
        named = self._quoted(table.label_tokens[row].tolist())
        token, previous, *_ = *named, "", ""
        numbers = table.label_numbers[row].tolist()
        if kind == "position" and numbers[0] == numbers[1]:
            kind = "one position"
        return _CLAIMS[kind].format(
            *numbers,
            tokens=" ".join(named),
            token=token,
            previous=previous,
            like="etc." if form == "caption" else "and the like",
            promotes=_promotes(form),
        )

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

    def _from_weights(self, form: Form) -> list[str]:
        """Names a neuron's top tokens if they stand out from the vocabulary. Any direction has some."""
        table = self._table
        if table.kind[self._row] != Kind.NEURON:
            return []
        sides = {
            "driven by": (table.driving_prominence, table.driving_tokens),
            _promotes(form): (table.promoted_prominence, table.promoted_tokens),
        }
        return [
            f"{verb} {' '.join(self._quoted(tokens[self._row, :_SHOWN_TOKENS].tolist()))}"
            for verb, (scores, tokens) in sides.items()
            if scores[self._row] >= _STANDING_OUT
        ]

    def _quoted(self, tokens: Sequence[int]) -> list[str]:
        return [quote(self._text(token)) for token in tokens if token >= 0]

    def _text(self, token: int) -> str:
        """A part of a character shows as the character that it belongs to in the feature's examples."""
        if is_split(spelled := self._spelling(token)):
            for example in self._table.example_tokens[self._row].tolist():
                if token in (shown := [other for other in example if other >= 0]):
                    return texts_in_context(list(map(self._spelling, shown)))[shown.index(token)]
        return token_text(spelled)


def _promotes(form: Form) -> str:
    return "promoting" if form == "clause" else "promotes"


class Facts(NamedTuple):
    """All that a component's words are made from."""

    node: NodeName
    token: Token | None = None  # that it stands for or stands on; for a head, the one that it reads most
    reads_others: bool = False  # under half of what a head reads is that token
    roles: Sequence[str] = ()  # a head's
    description: Description | None = None  # a feature's or a neuron's
    is_whole_residual: bool = False  # it is the error of a layer with no dictionary
    metric: str = ""  # the description of the graph's
    twin_token: Token | None = None  # in a difference, the other token that it stands for in the twin

    @property
    def read(self) -> int:
        """The position that a whole head reads most. It is -1 for any other component."""
        return self.token.position if self.token and self.node.kind == Kind.HEAD else -1


def is_automatic(facts: Facts) -> bool:
    """Whether its label comes from a feature's examples or weights, and no person chose it."""
    return facts.node.kind in BY_EXAMPLES and facts.description is not None and not facts.description.given


def is_untested(facts: Facts) -> bool:
    """Whether it is a feature with no description, or with one from before labels had tests."""
    if facts.description is None:
        return facts.node.kind in BY_EXAMPLES
    return is_automatic(facts) and facts.description.is_untested


def is_readable(facts: Facts) -> bool:
    """Whether its label says what it stands for."""
    return facts.node.kind in TELLING and not (is_untested(facts) or _claims_nothing(facts))


def _claims_nothing(facts: Facts) -> bool:
    if facts.description is None:
        return facts.node.kind in BY_EXAMPLES
    return is_automatic(facts) and not facts.description.claims("label")


def label(facts: Facts) -> str:
    return AUTOMATIC * is_automatic(facts) + unmarked(facts)


def unmarked(facts: Facts) -> str:
    """Its label without the mark of an automatic one, which the page shows by italics."""
    if facts.node.kind in BY_EXAMPLES:
        description = facts.description
        return NOT_DESCRIBED if description is None else description.given or description.automatic
    if facts.is_whole_residual:
        return "the whole residual: no dictionary"
    return _filled(_LABELS.get(facts.node.kind, (facts.node.kind.word,)), facts)


def _filled(templates: Sequence[str], facts: Facts) -> str:
    node = facts.node
    token = "" if facts.token is None else quote(facts.token.text)
    token += " and others" * facts.reads_others
    token += "" if facts.twin_token is None else f" in place of {quote(facts.twin_token.text)}"
    return templates[0 if token else -1].format(
        token=token,
        layer=node.layer,
        index=node.index,
        position=node.position,
        head=Head(node.layer, node.index),
        roles=f" ({', '.join(facts.roles)})" if facts.roles else "",
        metric=facts.metric,
    )


def clause(facts: Facts) -> str:
    """It reads on from "a query that is". A person's label may be anything, and so is quoted."""
    kind = facts.node.kind
    if kind in (Kind.POSITION, Kind.POSITION_FEATURE):
        return "at its position" if facts.node.position < 0 else f"at position {facts.node.position}"
    if kind in OF_TOKENS:
        return _filled([f"{OF_TOKENS[kind]} {{token}}"], facts)
    if kind in (Kind.HEAD, Kind.MLP, Kind.EXPERT):
        return f"written by {label(facts)}"
    if facts.description is not None and is_automatic(facts):
        return facts.description.claims("clause") or facts.description.unlabelled()
    return label(facts) if kind in OWN_TOKENS else f"labelled {quote(label(facts))}"


def caption(facts: Facts, is_whole: bool = False) -> str:
    """For a node of the page. Unless it `is_whole`, what the node's card repeats is left out."""
    if facts.node.kind in _CAPTIONS:
        return _filled(_CAPTIONS[facts.node.kind], facts)
    if _claims_nothing(facts):
        unit = facts.node.in_layer
        return f"{unit} {unmarked(facts)}" if is_whole else f"{unit}, unlabelled"
    if facts.description is not None and is_automatic(facts):
        return facts.description.claims("caption")
    return unmarked(facts)


def described(name: str, text: str, kind: str) -> str:
    """A name and its label, unless that is only the word for its kind."""
    return name if text == kind else f"{name} {text}"
