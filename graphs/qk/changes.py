"""What differs for one head between a prompt and its twin: its attention, and the terms behind that."""

from dataclasses import dataclass, field

from graphs.qk.contrasts import contrast
from graphs.qk.differences import difference
from graphs.qk.edges import SIDES
from graphs.qk.reasons import with_whole_directions
from graphs.qk.rivals import strongest_rivals
from graphs.schema.names import Triple
from graphs.schema.tables import GraphData
from graphs.schema.terms import Term, TermMatrix
from graphs.schema.tokens import quote

_TERMS = 3
_SEARCHED = 50
_MATTERS = 0.2  # of the effect: a change in attention that gives less is not worth explaining


@dataclass(frozen=True)
class Change:
    effect: float  # of the change in what the head takes from its key
    by_attention: float  # the part of that which the change in attention gives. The rest is the value's
    attention: float
    twin_attention: float
    rival: int | None = None  # the other key of highest score in the prompt
    # The key's lead over it, less the lead in the twin; `None` if no terms are stored.
    gap: float | None = None
    terms: list[Term] = field(default_factory=list)  # the differences that go most that way

    @property
    def is_in_attention(self) -> bool:
        return abs(self.by_attention) >= _MATTERS * abs(self.effect)


def change_of(data: GraphData, triple: Triple) -> Change | None:
    """It is `None` with no twin, and for a traced score, whose own head has no effect on it."""
    table = data.head_effects
    rows = table.rows_of(triple)
    if not (data.provenance.counterfactual and len(rows)):
        return None
    columns = table.effect, table.by_attention, table.attention, table.twin_attention
    effect, by_attention, attention, twin_attention = (float(column[rows[0]]) for column in columns)
    if triple not in data.matrices:
        return Change(effect, by_attention, attention, twin_attention)
    # With no other key, the sink is the rival, and its terms are not stored.
    rivals = [
        triple._replace(key=key) for key in strongest_rivals(data.matrices[triple].score_row, triple.key, 1)
    ]
    if any(rival not in data.matrices for rival in rivals):
        return Change(effect, by_attention, attention, twin_attention)
    matrix = contrast(*(_difference(data, member) for member in (triple, *rivals)))
    rival = rivals[0].key if rivals else None
    terms = _leading(matrix, data.provenance.basis == "writes")
    return Change(effect, by_attention, attention, twin_attention, rival, matrix.change, terms)


def _difference(data: GraphData, triple: Triple) -> TermMatrix:
    prompt = with_whole_directions(data.matrices[triple], data.tokens)
    return difference(prompt, with_whole_directions(data.twin_matrices[triple], data.twin_tokens))


def _leading(matrix: TermMatrix, of_writes: bool) -> list[Term]:
    """Pairs of features, or each side's writers, since a pair of writers is seldom large."""
    lists = (
        [matrix.terms(marginal=side, features_only=True) for side in SIDES]
        if of_writes
        else [matrix.terms(_SEARCHED)]
    )
    agreeing = ([term for term in terms if term.value * (matrix.change or 0.0) > 0] for terms in lists)
    return [term for terms in agreeing for term in terms[:_TERMS]]


def change_in_short(change: Change, tokens: list[str]) -> str:
    said = (
        f"Its effect against the twin is {change.effect:+.2f}, and its attention is {change.attention:.2f} "
        f"here and {change.twin_attention:.2f} there."
    )
    if not change.is_in_attention:
        return (
            f"{said} The effect comes from the value that it reads there, and not from where the head looks."
        )
    said += f" That change in attention gives {change.by_attention:+.2f}."
    if change.gap is None or not change.terms:
        return said
    lead = "score" if change.rival is None else f"lead over {change.rival} {quote(tokens[change.rival])}"
    if change.terms[0].query and change.terms[0].key:
        first = change.terms[0]
        where = f"from the pair ({first.query and first.query.label}) x ({first.key and first.key.label})"
    else:
        leaders = {
            side: getattr(t, side).label for t in reversed(change.terms) for side in SIDES if getattr(t, side)
        }
        where = "from " + ", and from ".join(
            f"{leaders[side]} on the {side} side" for side in SIDES if side in leaders
        )
    return f"{said} The key's {lead} differs by {change.gap:+.2f}. The largest part comes {where}."
