"""Why a head looks where it does, in sentences: for one prompt, against its twin, and over a task."""

from collections.abc import Mapping, Sequence

from graphs.qk.edges import SIDES
from graphs.qk.reasons import CLEAR_GAP, ENOUGH, Change, Reason, Reasons, by_size
from graphs.schema.components import Component
from graphs.schema.kinds import EMBEDDINGS, Kind
from graphs.schema.names import Triple
from graphs.schema.tables import Provenance
from graphs.schema.tasks import LeadingHead, Place, RecurringTerms, TaskUnit
from graphs.schema.terms import Term
from graphs.schema.tokens import quote
from graphs.wording import labels

GRAPH = "GRAPH"  # stands for the file's name in a command
_NOTABLE = 0.1  # of a gap
_WORTH_NAMING = 0.2  # of the size of all routes, or of one route
_RECURS = 0.5  # of the prompts
_NO_RIVAL = "It has no other key to choose but the sink."


def place(tokens: Sequence[str], position: int) -> str:
    return f"{position} {quote(tokens[position])}"


def named(component: Component) -> str:
    return labels.described(component.name, component.label, component.kind)


def pair(term: Term | Reason) -> str:
    """A term's sides, as a row of a report."""
    sides = filter(None, (term.query, term.key))
    return "  x  ".join("any query" if side.node.kind == Kind.BIAS else named(side) for side in sides)


def _seeking(query: str | None, key: str, on_rival: bool) -> str:
    """A pair as a clause, from what each side is. A query of `None` is the bias."""
    if query is None:
        return f"the head's bias {'is against' if on_rival else 'favours'} a key that is {key}"
    return f"a query that is {query} {'avoids' if on_rival else 'seeks'} a key that is {key}"


def _because(reason: Reason) -> str:
    query = None if reason.query.node.kind == Kind.BIAS else labels.clause(reason.query.facts)
    return _seeking(query, labels.clause(reason.key.facts), reason.on_rival)


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _first_on_each_side(terms: Sequence[Term]) -> dict[str, Component]:
    found: dict[str, Component] = {}
    for side in SIDES:
        if first := next(filter(None, (getattr(term, side) for term in terms)), None):
            found[side] = first
    return found


def in_short(found: Reasons | None, tokens: Sequence[str], of_writes: bool) -> str:
    if found is None:
        return "Its terms are not in the file."
    if found.rival is None:
        return _NO_RIVAL
    rival = place(tokens, found.rival.key)
    if found.rival.gap < CLEAR_GAP:
        how = "higher" if found.rival.gap < -CLEAR_GAP else "about as high"
        return f"It does not single this key out, since {rival} scores {how}."
    lead = f"its lead over {rival}"
    if of_writes:
        return _by_writers(found, found.rival.gap, lead)
    if not found.readable:
        return f"No large part of {lead} can be read."
    why = _because(found.leading[0])
    if found.readable < ENOUGH:
        return f"Only {found.readable:.0%} of {lead} can be read. In that part, {why}."
    sentence = f"{_sentence(why)} Reasons that can be read hold {found.readable:.0%} of {lead}."
    if found.obstacle == "error":
        errors = found.sums["error"]
        return f"{sentence} But terms with an error add up to {errors:+.2f}, of {found.rival.gap:+.2f}."
    return sentence


def advice(found: Reasons | None, provenance: Provenance, triple: Triple) -> str:
    """What to try when little can be read."""
    qk = f"qktrace qk {GRAPH} --head {triple.head} --query {triple.query} --key {triple.key}"
    qk += " --of prompt" if provenance.counterfactual else ""
    if found is None:
        return f"`{qk}` computes them."
    if found.rival is not None and found.rival.gap < CLEAR_GAP:
        return f"`{qk} --versus 0` says what draws it here from the sink."
    if found.obstacle and triple.key == provenance.first_position == 0:
        return "No dictionary describes position 0. Trace with no dictionaries, or put BOS first (--bos)."
    versus = "" if found.rival is None else f"--versus {found.rival.key}"
    match found.obstacle:
        case "error" if not (provenance.token_features or provenance.sublayers):
            return "What is unread is mostly in errors. Trace again with --token-features."
        case "error":
            remedies = {"transcoder": "use larger dictionaries", "tokens": "train dictionaries"}
            remedy = remedies.get(provenance.dictionaries_kind, "train a larger preset")
            writers = f"`{qk} {versus} --basis writes` says who wrote them"
            return f"What is unread is mostly in errors. {writers}. Or {remedy}."
        case "unlabelled":
            reason = next(reason for reason in found.leading if not reason.readable)
            unread = reason.query if reason.key.is_labelled else reason.key
            if labels.is_untested(unread.facts):
                return (
                    "What is unread is mostly in features with no tested label. Run "
                    "`qktrace features DICTIONARIES --scan`, and trace again."
                )
            shown = f"`qktrace features {GRAPH} {unread.node.unit}` shows one"
            return f"What is unread is mostly in unlabelled features. {shown}."
        case "shared":
            return (
                "What is unread is mostly in what both keys have, such as a bias or the same token, and "
                f"so comes from where they stand. `{qk} {versus}` lists those terms."
            )
        case "spread":
            return f"What is unread is mostly in small terms. `{qk} {versus} --factors` groups them."
    return ""


def _held_by_writers(found: Reasons) -> dict[str, float]:
    """By side: the part of the gap that its leading writers add up to."""
    by_side = {side: [term.value for term in found.writers if getattr(term, side)] for side in SIDES}
    return {side: sum(values) for side, values in by_side.items() if values}


def _first_writers(found: Reasons) -> str:
    return ", and ".join(
        f"{'the embedding of ' * (writer.node.kind in EMBEDDINGS)}{writer.label} in its {side}"
        for side, writer in _first_on_each_side(found.writers).items()
    )


def _by_writers(found: Reasons, gap: float, lead: str) -> str:
    if not (held := _held_by_writers(found)):
        return f"No head or MLP adds to {lead}, which comes from the biases."
    shares = " and ".join(f"{by_size(part, gap):.0%} of it in the {side}" for side, part in held.items())
    return f"What adds most to {lead} is {_first_writers(found)}. The leading writers hold {shares}."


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
    first = _first_on_each_side(change.terms)
    if change.terms[0].query and change.terms[0].key:
        where = f"the pair ({first['query'].label}) x ({first['key'].label})"
    else:
        where = ", and from ".join(f"{writer.label} on the {side} side" for side, writer in first.items())
    lead = changed_lead(change, tokens)
    return f"{said} The key's {lead} differs by {change.gap:+.2f}. The largest part comes from {where}."


def changed_lead(change: Change, tokens: Sequence[str]) -> str:
    return "score" if change.rival is None else f"lead over {place(tokens, change.rival)}"


def task_unit(component: Component, label: str | None = None) -> TaskUnit:
    """Of a component with no position. `label` is its own in one row, such as a pair's."""
    node = component.node
    unmarked = labels.unmarked(component.facts) if label in (None, component.label) else str(label)
    return TaskUnit(component.kind, node.layer, node.index, unmarked, labels.caption(component.facts))


def side_of_pair(component: Component, detail: str) -> tuple[str, str]:
    """The label and the clause of one side of a recurring pair.

    `detail` is what it mostly stands for: some tokens in quotes, or the place that a head reads.
    """
    kind = component.node.kind
    if kind in labels.OF_TOKENS:
        label = f"{labels.OF_TOKENS[kind]} {detail or 'a token of the other keys'}"
        return label, label
    label = "any query" if kind == Kind.BIAS else component.label
    if kind == Kind.HEAD and detail:
        return f"{label} from [{detail}]", f"written by {label} from [{detail}]"
    if component.is_labelled:
        return label, labels.clause(component.facts)
    return label, f"marked by {component.node.unit} ({labels.unmarked(component.facts)})"


def recurring_pair(
    sides: Sequence[Component], details: Sequence[str], on_rivals: bool, is_one_token: bool
) -> str:
    """The query's and the key's components, with their details as in `side_of_pair`, as a clause."""
    query, key = (side_of_pair(*side)[1] for side in zip(sides, details, strict=True))
    if is_one_token:
        key = f"{labels.OF_TOKENS[sides[1].node.kind]} that same token"
    return _seeking(None if sides[0].node.kind == Kind.BIAS else query, key, on_rivals)


def over_task(leader: LeadingHead, places: Mapping[str, Place], has_twins: bool, n_prompts: int) -> list[str]:
    """Where a leading head looks, what feeds it, and why it looks there."""
    look = next((look for look in leader.looks if look.key == leader.key), None)
    where = f"It looks from {places[leader.query].label} to {places[leader.key].label}"
    if look is not None:
        baseline = "in the twins" if has_twins else "on the mean residuals"
        where += f", with attention {look.attention:.2f} against {look.twin_attention:.2f} {baseline}"
        if look.prompts < n_prompts:
            where += (
                f". That and its pairs are of the {look.prompts:,} prompts of {n_prompts:,} with both places"
            )
    return [f"{where}.", _routes(leader), _recurring(leader.terms)]


def _routes(leader: LeadingHead) -> str:
    size = sum(abs(route.effect) for route in leader.routes)
    parts = []
    for route in sorted(leader.routes, key=lambda route: -abs(route.effect)):
        if abs(route.effect) > _WORTH_NAMING * size:
            leading = [w for w in route.writers if w.effect / route.effect >= _WORTH_NAMING][:2]
            names = " and ".join(f"{writer.label} mostly at [{writer.place}]" for writer in leading)
            parts.append(
                f"Its {route.side} gives {route.effect:+.2f} of the effect, from {names or 'many writers'}."
            )
    return " ".join(parts) or "None of its inputs differs."


def _recurring(by_basis: list[RecurringTerms]) -> str:
    """By a large pair that recurs, of features if there is one. If none can be read, by writers too."""
    if not by_basis:
        return _NO_RIVAL
    if (gap := by_basis[0].gap) < CLEAR_GAP:
        return f"It does not single that key out, whose score is {gap:+.1f} from the other keys'."
    errors = by_basis[0].error / gap
    lead = f"The sink aside, the key's score leads the others' by {gap:.1f}"
    lead += f", and terms with an error hold {by_size(errors):.0%} of that." if errors >= ENOUGH else "."
    pairs = [p for terms in by_basis for p in terms.pairs if p.share >= _RECURS and p.mean >= _NOTABLE * gap]
    sentence = "No one pair gives a tenth of that in half of the prompts."
    if best := next((one for one in pairs if one.readable), next(iter(pairs), None)):
        sentence = f"In {best.share:.0%} of the prompts {best.in_words}, which gives {best.mean:+.1f}"
        sentence += " by lowering the other keys." if best.on_rivals else "."
        if best.readable:
            return f"{lead} {sentence}"
    sides = {"query": by_basis[-1].queries, "key": by_basis[-1].keys}
    most = [
        f"{first.label} on the {side} side ({first.value:+.1f})"
        for side, marginals in sides.items()
        for first in marginals[:1]
    ]
    writers = f" Of the writers, most comes from {', and from '.join(most)}." if most else ""
    return f"{lead} {sentence}{writers}"
