"""The terms behind a reason, line by line: for one prompt, against its twin, and over a task."""

from collections.abc import Iterator, Sequence

from graphs.qk.edges import SIDES
from graphs.qk.reasons import Change, Reason, Reasons
from graphs.schema.kinds import ERRORS, LEARNED
from graphs.schema.tasks import LeadingHead, RecurringTerms, TaskUnit
from graphs.schema.terms import Term
from graphs.wording.labels import described
from graphs.wording.numbers import chance, signed
from graphs.wording.reasons import changed_lead, named, pair, place

Line = tuple[str, str]  # a short title, which may be empty, and a text

_ROUNDING = 1e-4  # of a score
_WORTH_OPENING = 0.2  # of a reason: the share that its classes must have to be listed


def entry(title: str, value: float, text: str) -> Line:
    return title, f"{signed(value):>7}  {text}"


def change_lines(tokens: Sequence[str], change: Change) -> Iterator[Line]:
    if change.gap is None:
        return
    lead = changed_lead(change, tokens)
    yield ("differs", f"its {lead} is {signed(change.gap)} from the twin's. These differ most that way:")
    for term in change.terms:
        side = "" if term.query and term.key else "query" if term.query else "key"
        yield entry(
            side, term.value, f"{pair(term)}  (as in the twin, attention {chance(term.attention_without)})"
        )


def reason_lines(tokens: Sequence[str], reasons: Reasons, of_writes: bool) -> Iterator[Line]:
    if (rival := reasons.rival) is None:
        lead = "it sees no other key but the sink"
    else:
        lead = f"it scores {signed(rival.gap)} against its strongest rival, {place(tokens, rival.key)}"
        lead += ", which gets more" if rival.gap < 0 else ""
    if of_writes:
        yield ("why", f"{lead}. Each side's writers add up to that, and these most favour the key:")
        yield from _writers(reasons)
        for term in reasons.terms[:1]:
            yield entry("pair", term.value, f"{pair(term)}  {_without(term)}")
    else:
        held = "most favour the key" if reasons.held is None else f"hold {reasons.held:.0%} of it by size"
        if reasons.held is not None and reasons.readable != reasons.held:
            held += f", and those that can be read {reasons.readable:.0%}"
        yield ("why", f"{lead}. These reasons {held}:" if reasons.leading else lead)
        for i, reason in enumerate(reasons.leading):
            yield from _reason(reason, with_classes=i == 0 and reason.readable)
        yield ("in all", _sums(reasons))
    if not (reasons.searched or of_writes):
        yield ("not to", "the file does not say: `qktrace rivals` searches the other keys")
    if inhibitor := reasons.inhibitor:
        sides = f"{named(inhibitor.query)}  x  {named(inhibitor.key)}"
        gain = f"(without it {place(tokens, inhibitor.rival)} gets {chance(inhibitor.attention_without)})"
        yield entry("not to", inhibitor.value, f"{sides}  {gain}")


def _reason(reason: Reason, with_classes: bool) -> Iterator[Line]:
    note = "on the rival; " if reason.on_rival else ""
    yield entry("", reason.value, f"{pair(reason)}  ({note}without it {chance(reason.attention_without)})")
    if with_classes and reason.class_pairs and reason.by_classes >= _WORTH_OPENING * reason.value:
        yield ("", f"{'':9}of which {signed(reason.by_classes)} is from classes of tokens, such as")
        for term in reason.class_pairs:
            note = "  (on the rival)" if term.held_by == "rivals" else ""
            yield ("", f"{'':9}{signed(term.value):>7}  {pair(term)}{note}")


def _sums(reasons: Reasons) -> str:
    with_features = "with a learned feature" if "token_features" in reasons.sums else "between features"
    words = {
        "token_features": "between token features",
        "features": with_features,
        "bias": "with a bias",
        "sink": "with the sink",
        "error": "with an error",
    }
    return ", ".join(f"{signed(total)} {words[sort]}" for sort in words if (total := reasons.sums.get(sort)))


def _without(term: Term) -> str:
    note = "on the rival; " if term.held_by == "rivals" else ""
    return f"({note}without it {chance(term.attention_without)})"


def _writers(reasons: Reasons) -> Iterator[Line]:
    for side in SIDES:
        terms = [term for term in reasons.writers if getattr(term, side)]
        for i, term in enumerate(terms):
            yield entry("" if i else side, term.value, f"{named(getattr(term, side))}  {_without(term)}")
        rest = 0.0 if reasons.rival is None else reasons.rival.gap - sum(term.value for term in terms)
        if terms and abs(rest) >= _ROUNDING:
            yield entry("", rest, "all others")


def behind_the_error(reasons: Reasons) -> Iterator[Line]:
    sides = "both sides" if len(reasons.error_sides) > 1 else f"the {reasons.error_sides[0]} side"
    if reasons.writers:
        yield ("", f"an error leads on {sides}. These heads and MLPs wrote what favours the key there:")
        yield from _writers(reasons)
    else:
        yield (
            "",
            f"an error leads on {sides}: `qktrace qk --basis writes` says which heads and MLPs wrote it",
        )


def recurring_side(label: str, unit: TaskUnit) -> str:
    """Only a learned feature and an error need their names. The labels of all others say which they are."""
    return described(unit.node.unit, label, unit.kind) if unit.node.kind in (*LEARNED, *ERRORS) else label


def recurring_note(on_rivals: bool, same_token: float | None) -> str:
    return "lowers the other keys" if on_rivals else f"one token in {same_token:.0%}" if same_token else ""


def recurring_lead(leader: LeadingHead, terms: RecurringTerms) -> str:
    errors = f", of which terms with an error give {signed(terms.error)}" if terms.basis == "features" else ""
    by = "features" if terms.basis == "features" else "writers"
    return f"by {by}, the score of [{leader.key}] less the other keys' is {signed(terms.gap)}{errors}"
