"""The answer of `why` as a picture: the prompt, the tokens that matter, and the heads as arcs over it.

One SVG serves the page, a notebook and a file. It is as wide as a paper's column, and lengths are in points.
"""

from collections import defaultdict
from html import escape
from itertools import accumulate
from unicodedata import east_asian_width

from graphs.plots.style import COLUMN_INCHES, FONT
from graphs.schema.tokens import printable
from graphs.schema.why import Findings

_WIDTH = 72 * COLUMN_INCHES
_CHARACTER = 0.61 * FONT  # of a monospace font
_PADDING = 2.5  # around a token
_SLANTED_SLOTS = 21  # as many as have a line's height each
_LONGEST = 14  # characters of a slanted token
_SLANT = 50  # degrees
_LEVEL = 11.0  # from one arc's top to the next
_MARK = "#fde7a9"
_COLOURS = ("#9a3f77", "#0072b2", "#b35400", "#00795a", "#5c4bb0", "#5f6875")


def arcs_of(why: Findings) -> dict[tuple[int, int], list[str]]:
    """By query and key, the heads that look there."""
    found = defaultdict(list)
    for head in (head for head in why.heads if head.is_a_look):
        found[head.query, head.key].append(head.head)
    return dict(list(found.items())[: len(_COLOURS)])


def marked(why: Findings) -> set[int]:
    """The positions that the question depends on."""
    return {position for rule in why.depends_on for position in rule.positions}


def draw_why(why: Findings) -> str:
    arcs = arcs_of(why)
    slots = _slots(why, [position for ends in arcs for position in ends])
    numbered = marked(why).union(*arcs)
    texts = ["…" if at is None else f"{at} " * (at in numbered) + _text(why.tokens[at]) for at in slots]
    widths = [_length(text) + _PADDING for text in texts]
    is_level = sum(widths) <= _WIDTH
    below = 0.0
    if is_level:
        left = (_WIDTH - sum(widths)) / 2
    else:
        texts = [text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…" for text in texts]
        below = 0.8 * max(map(_length, texts))
        left = 0.6 * max(_length(text) - 14 * i for i, text in enumerate(texts))
        widths = [(_WIDTH - left - _PADDING) / len(slots)] * len(slots)
    middles = [left + end - width / 2 for end, width in zip(accumulate(widths), widths, strict=True)]
    x = dict(zip(slots, middles, strict=True))
    base = _LEVEL * (len(arcs) + 1.3)
    height = base + 26 + below

    parts = [f'<rect width="{_WIDTH}" height="{height:.1f}" fill="#fff"/>']
    for position, text, middle in zip(slots, texts, middles, strict=True):
        turn = "" if is_level else f" rotate({-_SLANT})"
        start = -_length(text) / (2 if is_level else 1)
        fill = _MARK if position in marked(why) else "none"
        parts.append(
            f'<g transform="translate({middle:.1f} {base + (7 if is_level else 4):.1f}){turn}">'
            f'<rect x="{start - 0.8:.1f}" y="-4.5" width="{_length(text) + 1.6:.1f}" height="9" rx="1.5" '
            f'fill="{fill}"/><text x="{start:.1f}" y="2.4">{escape(text)}</text></g>'
        )
    parts.append(
        f'<g transform="translate(2 {height - 6:.1f})" fill="#5f6875">'
        f'<rect y="-4" width="9" height="8" rx="1.5" fill="{_MARK}"/>'
        '<text x="12" y="2.4">matters to the answer. Arcs go from query to key.</text></g>'
    )
    by_span = sorted(arcs, key=lambda ends: ends[0] - ends[1])
    drawn = [
        _arc(x[ends[0]], x[ends[1]], base, _LEVEL * (by_span.index(ends) + 1), heads, colour)
        for (ends, heads), colour in zip(arcs.items(), _COLOURS, strict=False)
    ]
    parts += [*(line for line, _ in drawn), *(label for _, label in drawn)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}pt" height="{height:.1f}pt" role="img" '
        f'viewBox="0 0 {_WIDTH} {height:.1f}" font-size="{FONT}" font-family="DejaVu Sans Mono, Menlo, '
        f'Consolas, monospace"><title>Where the leading heads look</title>{"".join(parts)}</svg>'
    )


def _text(token: str) -> str:
    return printable(token.replace("\n", "↵")).strip(" ") or "·"


def _length(text: str) -> float:
    return _CHARACTER * sum(1 + (east_asian_width(character) in "WF") for character in text)


def _slots(why: Findings, ends: list[int]) -> list[int | None]:
    """The positions that are shown: those that matter, and then their neighbours. `None` is a gap."""
    n = len(why.tokens)
    first = [*ends, why.position, *sorted(marked(why))]
    near = (
        p + step for distance in range(1, _SLANTED_SLOTS) for p in first for step in (-distance, distance)
    )
    shown: set[int] = set(ends)

    def with_gaps(positions: set[int]) -> list[int | None]:
        found: list[int | None] = []
        for position in sorted(positions):
            found += [position] if not position or position - 1 in positions else [None, position]
        return found + [None] * (n - 1 not in positions)

    for position in (position for position in (*first, *near) if 0 <= position < n):
        if len(with_gaps(shown | {position})) <= _SLANTED_SLOTS:
            shown.add(position)
    return with_gaps(shown)


def _arc(
    query: float, key: float, base: float, height: float, heads: list[str], colour: str
) -> tuple[str, str]:
    """From the query up, across, and down to an arrow at the key. The label is drawn over all arcs."""
    top = base - height
    turn = min(height, (query - key) / 2)
    line = (
        f'<path d="M{query:.1f} {base:.1f}Q{query:.1f} {top:.1f} {query - turn:.1f} {top:.1f}'
        f'H{key + turn:.1f}Q{key:.1f} {top:.1f} {key:.1f} {base - 2:.1f}" '
        f'fill="none" stroke="{colour}" stroke-width="0.9"/>'
        f'<path d="M{key:.1f} {base + 0.5:.1f}l-2 -4.5h4z" fill="{colour}"/>'
    )
    text = " ".join(heads[:6]) + " …" * (len(heads) > 6)
    width = _length(text)
    left = min(max((query + key - width) / 2, 1), _WIDTH - width - 1)
    label = (
        f'<rect x="{left - 1:.1f}" y="{top - 8.6:.1f}" width="{width + 2:.1f}" height="8" fill="#fff"/>'
        f'<text x="{left:.1f}" y="{top - 2:.1f}" fill="{colour}">{escape(text)}</text>'
    )
    return line, label
