"""A head's reasons in plain sentences, which the command line and the viewer both show."""

import re
from collections.abc import Sequence

from graphs.qk.edges import SIDES
from graphs.qk.reasons import CLEAR_GAP, ENOUGH, Reason, Reasons
from graphs.schema.labels import AUTOMATIC, is_untested
from graphs.schema.records import Component
from graphs.schema.tables import Provenance
from graphs.schema.tokens import quote

_NOTABLE = 0.1  # of a gap
_SCORE = re.compile(r" \(r=[\d.]+\)$")


def _share_of(share: float, whole: str) -> str:
    beyond = ", while other terms count against it" if round(share, 2) > 1 else ""
    return f"{share:.0%} of {whole}{beyond}"


def in_short(found: Reasons | None, tokens: Sequence[str], of_writes: bool) -> str:
    if found is None:
        return "Its terms are not in the file."
    if found.rival is None:
        return "It has no other key to choose but the sink."
    rival = f"{found.rival.key} {quote(tokens[found.rival.key])}"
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
        return f"Only {_share_of(found.readable, lead)} can be read. In that part, {why}."
    told = f"{why[0].upper()}{why[1:]}. Reasons that can be read hold {_share_of(found.readable, lead)}."
    if found.obstacle == "error":
        return f"{told} But terms with an error hold {found.sums['error'] / found.rival.gap:.0%} of it."
    return told


def advice(found: Reasons | None, made: Provenance, where: str) -> str:
    """What to try when little can be read. `where` is the head's options in a command."""
    qk = f"qktrace qk GRAPH {where}"
    if found is None:
        return f"`{qk}` computes them."
    if found.rival is not None and found.rival.gap < CLEAR_GAP:
        return f"`{qk} --versus 0` says what draws it here from the sink."
    versus = "" if found.rival is None else f"--versus {found.rival.key}"
    match found.obstacle:
        case "error" if not (made.token_features or made.sublayers):
            return "What is unread is mostly in errors. Trace again with --token-features."
        case "error":
            remedies = {"transcoder": "use larger dictionaries", "tokens": "train dictionaries"}
            remedy = remedies.get(made.dictionaries_kind, "train a larger preset")
            writers = f"`{qk} {versus} --basis writes` says who wrote them"
            return f"What is unread is mostly in errors. {writers}. Or {remedy}."
        case "unlabelled":
            reason = next(reason for reason in found.leading if not reason.readable)
            unread = reason.query if reason.key.is_labelled else reason.key
            if is_untested(unread.label):
                return (
                    "What is unread is mostly in features with no tested label. Run "
                    "`qktrace features DICTIONARIES --scan`, and trace again."
                )
            name = unread.name.partition("@")[0]
            shown = f"`qktrace features GRAPH {name}` shows one"
            return f"What is unread is mostly in unlabelled features. {shown}."
        case "shared":
            return (
                "What is unread is mostly in what both keys have, such as a bias or the same token, and "
                f"so comes from where they stand. `{qk} {versus}` lists those terms."
            )
        case "spread":
            return f"What is unread is mostly in small terms. `{qk} {versus} --factors` groups them."
    return ""


def in_words(component: Component) -> str:
    """An automatic label reads on from "the query is". A person's label may be anything."""
    label = component.label
    if component.kind == "token":
        return f"on {label}"
    if component.kind == "position":
        return f"at position {component.name.partition('@')[2]}"
    if component.kind in ("head", "mlp"):
        return f"written by {label}"
    if component.kind == "says":
        return label.replace("says", "carrying a copy of", 1)
    if label.startswith(AUTOMATIC):
        return _SCORE.sub("", label.removeprefix(AUTOMATIC)).replace("promotes ", "promoting ", 1)
    return label if component.is_token_feature else f"labelled {quote(label)}"


def _because(reason: Reason) -> str:
    query = None if reason.query.kind == "bias" else in_words(reason.query)
    return seeking(query, in_words(reason.key), reason.on_rival)


def seeking(query: str | None, key: str, on_rival: bool) -> str:
    """A pair as a clause, from what each side is. A query of `None` is the bias."""
    if query is None:
        return f"the head's bias {'is against' if on_rival else 'favours'} a key that is {key}"
    return f"a query that is {query} {'avoids' if on_rival else 'seeks'} a key that is {key}"


def in_numbers(found: Reasons | None, tokens: Sequence[str], of_writes: bool) -> tuple[str, str]:
    """Why a head looks there, and what that leaves unexplained, in the units of its terms."""
    if found is None or found.rival is None or (gap := found.rival.gap) < CLEAR_GAP:
        return in_short(found, tokens, of_writes), ""
    lead = f"Its lead over {found.rival.key} {quote(tokens[found.rival.key])} is {gap:+.2f}"
    if of_writes:
        if not (held := _held_by_writers(found, gap)):
            return "No head or MLP draws it there.", f"{lead}, which comes from the biases."
        left = " and ".join(f"{gap * (1 - share):+.2f} in the {side}" for side, share in held.items())
        return f"It is drawn most by {_first_writers(found)}.", f"{lead}. The leading writers leave {left}."
    is_notable = abs(found.sums["error"]) >= _NOTABLE * gap
    errors = f" Terms with an error add up to {found.sums['error']:+.2f}." if is_notable else ""
    if not found.readable:
        return "No large part of its reason can be read.", f"{lead}, which is left unexplained.{errors}"
    why = _because(found.leading[0]) + (", as its rival is" if found.leading[0].on_rival else "")
    why = f"In part, {why}." if found.readable < ENOUGH else f"{why[0].upper()}{why[1:]}."
    read = gap * found.readable
    return (
        why,
        f"{lead}. Its leading reasons give {read:+.2f}, and all other terms {gap - read:+.2f}.{errors}",
    )


def _held_by_writers(found: Reasons, gap: float) -> dict[str, float]:
    """By side: the share of the gap that its leading writers hold."""
    by_side = {side: [term.value for term in found.writers if getattr(term, side)] for side in SIDES}
    return {side: sum(values) / gap for side, values in by_side.items() if values}


def _first_writers(found: Reasons) -> str:
    clauses = []
    for side in SIDES:
        for writer in [getattr(term, side) for term in found.writers if getattr(term, side)][:1]:
            embedding = "the embedding of " if writer.kind in ("token", "position") else ""
            clauses.append(f"{embedding}{writer.label} in its {side}")
    return ", and ".join(clauses)


def _by_writers(found: Reasons, gap: float, lead: str) -> str:
    if not (held := _held_by_writers(found, gap)):
        return f"No head or MLP adds to {lead}, which comes from the biases."
    shares = " and ".join(f"{share:.0%} of it in the {side}" for side, share in held.items())
    return f"What adds most to {lead} is {_first_writers(found)}. The leading writers hold {shares}."
