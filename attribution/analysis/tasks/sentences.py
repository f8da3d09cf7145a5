"""A leading head's account in a few plain sentences."""

from collections.abc import Mapping

from graphs.qk.reasons import CLEAR_GAP, ENOUGH
from graphs.schema.tasks import HeadAccount, Place, RecurringTerms

_WORTH_NAMING = 0.2  # of the size of all routes, or of one route
_LARGE = 0.1  # of the lead, for a pair
_RECURS = 0.5  # of the prompts


def in_short(account: HeadAccount, places: Mapping[str, Place], has_twins: bool, n_prompts: int) -> list[str]:
    look = next((look for look in account.looks if look.key == account.key), None)
    where = f"It looks from {places[account.query].label} to {places[account.key].label}"
    if look is not None:
        baseline = "in the twins" if has_twins else "on the mean residuals"
        where += f", with attention {look.attention:.2f} against {look.twin_attention:.2f} {baseline}"
        if look.prompts < n_prompts:
            where += (
                f". That and its pairs are of the {look.prompts:,} prompts of {n_prompts:,} with both places"
            )
    return [f"{where}.", _routes(account), _why(account.terms)]


def _routes(account: HeadAccount) -> str:
    size = sum(abs(route.effect) for route in account.routes)
    parts = []
    for route in sorted(account.routes, key=lambda route: -abs(route.effect)):
        if abs(route.effect) > _WORTH_NAMING * size:
            leading = [w for w in route.writers if w.effect / route.effect >= _WORTH_NAMING][:2]
            names = " and ".join(f"{writer.label} mostly at [{writer.place}]" for writer in leading)
            parts.append(
                f"Its {route.side} gives {route.effect:+.2f} of the effect, from {names or 'many writers'}."
            )
    return " ".join(parts) or "None of its inputs differs."


def _why(by_basis: list[RecurringTerms]) -> str:
    """By a large pair that recurs, of features if there is one. If none can be read, by writers too."""
    if not by_basis:
        return "It has no other key to choose but the sink."
    if (gap := by_basis[0].gap) < CLEAR_GAP:
        return f"It does not single that key out, whose score is {gap:+.1f} from the other keys'."
    errors = by_basis[0].error / gap
    lead = f"The sink aside, the key's score leads the others' by {gap:.1f}"
    lead += f", and terms with an error hold {errors:.0%} of that." if errors >= ENOUGH else "."
    pairs = [p for terms in by_basis for p in terms.pairs if p.share >= _RECURS and p.mean >= _LARGE * gap]
    told = "No one pair gives a tenth of that in half of the prompts."
    if pair := next((pair for pair in pairs if pair.readable), next(iter(pairs), None)):
        told = f"In {pair.share:.0%} of the prompts {pair.in_words}, which gives {pair.mean:+.1f}"
        told += " by lowering the other keys." if pair.on_rivals else "."
        if pair.readable:
            return f"{lead} {told}"
    sides = {"query": by_basis[-1].queries, "key": by_basis[-1].keys}
    most = [
        f"{first.label} on the {side} side ({first.value:+.1f})"
        for side, marginals in sides.items()
        for first in marginals[:1]
    ]
    writers = f" Of the writers, most comes from {', and from '.join(most)}." if most else ""
    return f"{lead} {told}{writers}"
