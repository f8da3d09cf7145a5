"""The report of `why`, line by line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphs.qk.reasons import ENOUGH
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.tokens import quote
from graphs.schema.why import Feeder, Findings, Look, ReasonTerm, Rule, WhyHead
from graphs.wording.numbers import chance
from graphs.wording.reasons import place

MOST_LINES = 35  # for six heads
_LINES_A_HEAD = 4
_CHARACTERS = 100  # of the prompt
_CAUSES = 3
_PARTLY = 3
_CHANGES = 4  # of one twin
_LITTLE = 0.25  # of the gap
_BARELY = 0.5  # in logits
_MOSTLY = 0.5
_NOT_ENOUGH = 1 / 3  # of the attention, on new prompts that fit
_NOT_NEEDED = 0.75  # of that, on those that break a rule
_LEGEND = (
    "patched: the fall when that head alone gets its output from a twin. needs: (attention if it is unmet).",
    "because: query x key terms of the key's lead in score, by the token or head that each side came from.",
)


def report(why: Findings, after: Sequence[str] = ()) -> list[str]:
    """The answer first. What feeds the last heads is left out if the report would not fit a screen."""
    first = opening(why)
    last = ["", *closing(why), *after]
    rows = _aligned([("head", "patched", "looks", "attention", "does"), *(row(why, h) for h in why.heads)])
    blocks = [dict(details(why, head)) for head in why.heads]
    most = MOST_LINES + (_LINES_A_HEAD + 1) * max(0, len(why.heads) - 6)
    spare = most - len(first) - len(last) - len(rows) - 1 - sum(map(len, blocks))
    for block in reversed(blocks):
        spare += spare < 0 and block.pop("fed by", None) is not None
    table = ["", rows[0]] if why.heads else []
    for line, block in zip(rows[1:], blocks, strict=True):
        table += [line, *(f"  {title:9}{text}" for title, text in block.items())]
    return [*first, *table, *(last if last[1:] else ())]


def opening(why: Findings) -> list[str]:
    """The answer, and then lines that each start with a title."""
    return [_answer(why), f"Prompt  {_prompt(why)}", *_generated(why), f"Twins   {_twins(why)}", *_cover(why)]


def closing(why: Findings) -> list[str]:
    return [*filter(None, [" ".join(_notes(why))]), *(_LEGEND if why.heads else ())]


def tests_of_look(why: Findings) -> Iterator[tuple[str, str]]:
    """The rules of the first head's look and their check, each with a title."""
    head = why.heads[0]
    ends = f"from {place(why.tokens, head.query)} to {place(why.tokens, head.key)}"
    yield "tested", f"{head.head} {ends}, with attention {head.attention:.2f}, in {_prompt(why)}"
    if head.is_a_look:
        yield "needs", _needs(why, head)
        yield "checked", _checked(head)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _places(why: Findings, positions: Sequence[int]) -> str:
    return _listed([place(why.tokens, position) for position in positions])


def _answer(why: Findings) -> str:
    subject = f"{quote(why.prediction.token)} ({chance(why.prediction.probability)})"
    if not why.is_of_tokens:
        subject = f"{why.question[:1].upper()}{why.question[1:]} ({why.value:+.2f})"
    elif why.position < len(why.tokens) - 1:
        subject += f" after {place(why.tokens, why.position)}"
    changed = {position for twin in why.twins for position in twin.changes}

    def telling(rule: Rule) -> tuple[bool | float, ...]:
        """Any prediction depends on the token that it follows."""
        is_plain = changed.isdisjoint(rule.positions) and rule.kind != "match"
        return is_plain, rule.positions == [why.position], rule.kind == "like", rule.kept

    rules = sorted(why.depends_on, key=telling)[:_CAUSES]
    rules = [rule for i, rule in enumerate(rules) if i < _CAUSES - 1 or not telling(rule)[0]]
    single = {rule.positions[0] for rule in rules if rule.kind != "match"}
    matches = [rule.positions for rule in rules if rule.kind == "match"]
    causes = [_places(why, sorted(single))] if single else []
    causes += [f"{_places(why, positions)} being the same" for positions in matches]
    answer = f"{subject} depends on {', and on '.join(causes) or 'no one token strongly'}."
    if (node := NodeName.match(why.question)) and node.kind == Kind.EXPERT:
        answer += " That is of what the expert writes. For why the router chose it, use qk --expert."
    return answer


def _prompt(why: Findings) -> str:
    text = why.text
    return quote(text) if len(text) <= _CHARACTERS else f"... {quote(text[-_CHARACTERS:])}"


def _generated(why: Findings) -> Iterator[str]:
    if why.answer_start is not None:
        first = why.answer_start - 1
        number = why.position - first
        before, after = "".join(why.answer[:number]), "".join(why.answer[number + 1 :])
        text = quote(f"{before[-_CHARACTERS // 2 :]}[{why.answer[number]}]{after[: _CHARACTERS // 2]}")
        others = f" Its tokens follow positions {first} to {first + len(why.answer) - 1}."
        yield f"Answer  {text} is what the model writes.{others * (len(why.answer) > 1)}"


def _twins(why: Findings) -> str:
    if not why.twins:
        return "There are none, since no token of the prompt may change."
    by_change = defaultdict(list)
    for twin in why.twins:
        positions = list(twin.changes)[:_CHANGES]
        more = " and more" if len(twin.changes) > _CHANGES else ""
        by_change[_places(why, positions)].append(_listed([quote(twin.changes[p]) for p in positions]) + more)
    changes = "; ".join(f"{old} -> {' or '.join(new)}" for old, new in by_change.items())
    return f"{changes}. That takes {why.question} from {why.value:+.2f} to {why.value - why.gap:+.2f}."


def _cover(why: Findings) -> Iterator[str]:
    if not (why.twins and why.gap and why.top > sum(not head.patched for head in why.heads)):
        return
    share = f"{why.covered:.0%} of that change" if why.together / why.gap <= 1 else "all of that change"
    text = f"Patched together, the heads below make {share}."
    if max(why.all_heads / why.gap, why.covered) < _MOSTLY:
        changed = [position for twin in why.twins for position in twin.changes if position <= why.position]
        last = place(why.tokens, max(changed, default=why.position))
        rest = f"Most stays at {last}, in its embedding and any MLPs."
        text = f"They do little here: those below make {share}. {rest}"
    elif why.covered < _LITTLE:
        text = f"The effect is spread over many: patched together, those below make only {share}."
    if why.is_of_tokens and abs(why.gap) < _BARELY:
        text = (
            f"The twins barely move the prediction, so the heads below do not explain it. They make {share}."
        )
    yield f"Heads   {text}"


def _notes(why: Findings) -> Iterator[str]:
    for head, patched in why.opposing.items():
        yield f"Head {head} works the other way ({patched:+.2f})."
    if why.untried:
        total = len(why.untried) + len(why.substitutions)
        yield f"The budget of runs left {len(why.untried):,} of {total:,} tokens untried. They may matter."


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(own, "<><><", widths, strict=True) for own in rows)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in own).rstrip() for own in cells]


def row(why: Findings, head: WhyHead) -> tuple[str, ...]:
    query, key = place(why.tokens, head.query), place(why.tokens, head.key)
    looks = f"{query} -> {key}", f"{head.attention:.2f}"
    if head.patched and not head.is_a_look:
        looks = (
            f"in place, at {query}" if head.key == head.query else f"hardly, from {query} to {key}",
            "",
        )
    if not head.patched:
        return head.head, "", *looks, "is the head in question"
    return head.head, f"{head.patched:+.2f}", *looks, _does(why, head) + _known_as(head)


def _known_as(head: WhyHead) -> str:
    """What its rules show it to be on this prompt, whatever it does on others."""
    matches = [set(rule.positions) for rule in head.rules if rule.kind == "match" and head.is_a_look]
    names = {head.key - 1: ", by induction", head.key: ", as a duplicate-token head"}
    return next((name for other, name in names.items() if any({other, head.query} <= m for m in matches)), "")


def _does(why: Findings, head: WhyHead) -> str:
    """By its largest path towards the question."""
    sign = 1 if head.patched > 0 else -1
    through_heads = head.effect - head.direct - head.through_mlps
    if head.query >= why.position and sign * head.direct >= max(
        sign * head.through_mlps, sign * through_heads
    ):
        what = quote(why.prediction.token) if why.is_of_tokens else "it"
        return f"{'raises' if sign > 0 else 'lowers'} {what} directly"
    if sign * head.through_mlps >= sign * through_heads:
        return "feeds later MLPs"
    fed = [other.head for other in why.heads if any(feeder.head == head.head for feeder in other.fed_by)]
    return f"feeds {_listed(fed[:2]) or 'later heads'}"


def details(why: Findings, head: WhyHead) -> Iterator[tuple[str, str]]:
    if not head.is_a_look:
        return
    yield "because", _because(why, head)
    if head.fed_by:
        yield "fed by", _fed_by(why, head.fed_by)
    earlier = (other for other in why.heads[: why.heads.index(head)] if other.is_a_look)
    alike = next((other for other in earlier if _needs_of(other) == _needs_of(head)), None)
    yield "needs", f"the same as {alike.head}" if alike and head.rules else _needs(why, head)
    yield "checked", _checked(head)


def reason_in_short(why: Findings, head: WhyHead) -> str:
    """For beside the graph, where the head's look has just been named."""
    said = f"It {row(why, head)[-1]}."
    return f"{said} Why it looks there: {_because(why, head)}." if head.is_a_look else said


def _needs_of(look: Look) -> list[tuple[str, list[int]]]:
    return [(rule.kind, rule.positions) for rule in look.rules] + [("partly", sorted(look.partly))]


def _term(term: ReasonTerm) -> str:
    return f"{term.query_label} x {term.key_label}{' lowers rivals' * term.on_rivals} {term.value:+.1f}"


def _because(why: Findings, head: WhyHead) -> str:
    if head.lead is None or head.rival is None:
        return "it has no other key to choose but the sink"
    if head.held is None:
        how = "higher" if head.lead < 0 else "about as high"
        return f"no clear reason: {place(why.tokens, head.rival)} scores {how}"
    if not head.reasons:
        return f"no clear reason: no term that names both sides adds much to its lead of {head.lead:.1f}"
    rest = head.lead - sum(term.value for term in head.reasons)
    text = f"{', '.join(map(_term, head.reasons))}, all else {rest:+.1f}: a lead of {head.lead:.1f}"
    if refuted := sorted({position for term in head.reasons for position in term.refuted}):
        return f"{text}. The tests disagree: it does not need {_places(why, refuted)}"
    return text if head.held >= ENOUGH else f"only in part: {text}"


def _fed_by(why: Findings, feeders: Sequence[Feeder]) -> str:
    groups = defaultdict(list)
    for feeder in feeders:
        groups[feeder.side, feeder.key, bool(feeder.rules or feeder.partly or why.untried)].append(
            feeder.head
        )
    sides = defaultdict(list)
    for (side, key, may_need), heads in groups.items():
        how = "" if may_need else " (whatever the tokens)"
        sides[side].append(f"{_listed(heads)} from {place(why.tokens, key)}{how}")
    return "; ".join(f"{side}: {', '.join(parts[:2])}" for side, parts in sides.items())


def _needs(why: Findings, look: Look) -> str:
    if not (look.rules or look.partly):
        tried = " that was tried" if len(why.substitutions) < why.position else ""
        return f"no token{tried} matters on its own, so it goes by position or by many tokens at once"
    by_kind = defaultdict(list)
    for rule in sorted(look.rules, key=lambda rule: rule.kept):
        by_kind[rule.kind].append(f"{_places(why, rule.positions)} ({rule.kept * look.attention:.2f})")
    words = {"exact": "exactly", "like": "a token like", "match": "a match of"}
    parts = [
        f"{words[kind]} {(', and of ' if kind == 'match' else ', ').join(needed)}"
        for kind, needed in by_kind.items()
    ]
    if look.partly:
        named = [place(why.tokens, position) for position in sorted(look.partly[:_PARTLY])]
        more = len(look.partly) - _PARTLY
        parts.append(f"in part {_listed([*named, f'{more} more'] if more > 0 else named)}")
    return "; ".join(parts)


def _counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _checked(head: WhyHead) -> str:
    check = head.check
    if not check.changed:
        return "it cannot be, since no other token has a plausible substitute"
    prompts = f"{_counted(check.prompts, 'prompt')} with {_counted(len(check.changed), 'new token')}"
    text = f"{check.fits:.2f} on {prompts}"
    if check.breaks is not None:
        text += f" and these needs met, {check.breaks:.2f} with one unmet"
    left = (check.breaks or 0.0) / (check.fits or 1.0)
    if check.fits < _NOT_ENOUGH * head.attention:
        return f"fails, as it needs more: {text}"
    if left > _NOT_NEEDED:
        return f"fails, as it needs less: {text}"
    return f"{'holds' if check.fits >= _MOSTLY * head.attention and left <= _MOSTLY else 'weak'}: {text}"
