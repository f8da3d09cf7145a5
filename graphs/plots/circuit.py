"""A task's circuit as a figure for a paper's column: each head above its place, and each edge by its side.

All lengths are in points. A layout library would choose the columns itself, and here they are the places.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from textwrap import wrap
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphs.plots.links import ELSEWHERE, OUTPUT, Link, Node, label_of, mean_links, ranked_links
from graphs.plots.style import COLOURS, COLUMN_INCHES, in_style, plain
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, whole_number
from graphs.schema.tasks import BasisName, TaskResult
from graphs.schema.tokens import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_EDGES = 1_000
_LINE = 8.5
_CHARACTER = 4.4  # the width of an average one
_SLOT = 32.0  # the width of a node, with its margins
_BOX = 10.0  # its height
_ROWS = (20.0, 34.0)  # the least and the most from one row to the next
_HEIGHT = 430.0  # of all rows, if that allows
# How far each of a curve's two controls goes aside.
_BENDS = np.array(list(product((0, 12, -12, 24, -24, 40, -40, 60, -60, 90, -90), repeat=2)))
# By side: its name in the legend, its colour, its dashes, and where it enters its head.
_STYLES: dict[str | None, tuple[str, str, Any, float]] = {
    "query": ("query", COLOURS[1], "-", -6.0),
    "key": ("key", COLOURS[2], (0, (3.5, 1.2)), 0.0),
    "value": ("value", COLOURS[0], (0, (1, 1)), 6.0),
    None: ("other", "0.62", "-", 0.0),
}
_AGAINST: dict[str, Any] = {
    "marker": "x",
    "markersize": 4,
    "markeredgewidth": 0.9,
    "linestyle": "",
    "color": "0.1",
}
Points = NDArray[np.float64]


@in_style
def plot_circuit(
    task: TaskResult,
    extent: Extent,
    n_edges: int | None,
    basis: BasisName | None,
    figure: "Figure | None" = None,
    inches: float = COLUMN_INCHES,
) -> "Axes":
    """The mean graph in that `basis`, or with none the ranked edges if there are any."""
    from matplotlib import pyplot  # slow to import

    if n_edges is not None and not 1 <= whole_number(n_edges, "a number of edges") <= MOST_EDGES:
        raise ValueError(f"a drawing cannot have {n_edges} edges: give from 1 to {MOST_EDGES:,}")
    if not 2 <= inches <= 100:
        raise ValueError(f"a drawing cannot be {inches} inches wide: give from 2 to 100")
    if basis not in (None, "writes", "features"):
        raise ValueError(f"a task has no mean graph of {basis!r}: choose writes or features")
    if task.edge_ranking and basis is None:
        links, title = ranked_links(task, extent, n_edges)
    else:
        links, title = mean_links(task, basis or "writes", n_edges)
    width = 72 * inches
    columns, column_of = _columns(task, links, int(width // _SLOT))
    slot = width / sum(map(len, columns.values()))
    labels = {
        place: _place_lines(task, place, int(slot * len(own) / _CHARACTER)) for place, own in columns.items()
    }
    # A feature's words are too long for a node, so it gets a number and a line in a key.
    features = sorted((node for node in column_of if node.words), key=lambda node: -node.depth)
    numbers = {node: i for i, node in enumerate(features, 1)}
    key = [
        line
        for node, number in numbers.items()
        for line in wrap(
            printable(f"{number}  {node.words}"), int(width / _CHARACTER), subsequent_indent=" " * 6
        )
    ]
    bottom = _LINE * (max(map(len, labels.values())) + len(key) + 2.2)
    cells = _cells(links, {node: columns[column] for node, column in column_of.items()})
    row = np.clip(_HEIGHT / max(y for _, y in cells.values()), *_ROWS)
    at = {node: np.array([slot * (x + 0.5), bottom + 10 + row * y]) for node, (x, y) in cells.items()}
    top = max(y for _, y in at.values()) + _BOX
    lines = wrap(title, int(width / (0.9 * _CHARACTER)))
    height = top + _LINE * len(lines) + 6

    figure = figure or pyplot.figure()
    figure.set_size_inches(inches, height / 72)
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    ax.set_axis_off()
    ax.text(width / 2, height - 2, "\n".join(lines), ha="center", va="top")
    for number, (place, own) in enumerate(columns.items()):
        left, right = slot * own.start, slot * own.stop
        ax.fill_between([left, right], bottom, top, color=("0.95", "1")[number % 2], linewidth=0, zorder=0)
        ax.text((left + right) / 2, bottom - 2, "\n".join(labels[place]), ha="center", va="top")
    _draw_links(ax, links, at, width)
    for node, (x, y) in at.items():
        label = str(numbers.get(node) or label_of(node.unit))
        is_head = node.unit.kind == Kind.HEAD
        colours = {"facecolor": "white", "edgecolor": "0.25"} if is_head else {"color": "0.88"}
        box = {"boxstyle": "round,pad=0.2", "linewidth": 0.5, **colours}
        gid = label if is_head and not node.words else None  # by which a page finds it
        ax.text(x, y, label, ha="center", va="center_baseline", bbox=box, zorder=3, gid=gid)
    for i, line in enumerate(reversed(key)):
        ax.text(2, _LINE * (2.1 + i), plain(line))
    for name, colour, dashes, _ in _STYLES.values():
        ax.plot([], [], color=colour, linestyle=dashes, linewidth=1.2, label=name)
    ax.plot([], [], label="negative", **_AGAINST)
    spacing: dict[str, Any] = {
        "borderaxespad": 0,
        "columnspacing": 0.8,
        "handlelength": 1.5,
        "handletextpad": 0.4,
    }
    ax.legend(loc="lower center", ncols=5, **spacing)
    return ax


def _columns(
    task: TaskResult, links: Sequence[Link], n_slots: int
) -> tuple[dict[str, range], dict[Node, str]]:
    """Each place's slots, and each node's column. Spare slots go to the places with most nodes."""
    nodes = list(dict.fromkeys(node for link in links for node in (link.source, link.receiver)))
    counts = Counter(node.place for node in nodes)
    shown = [place for place, _ in counts.most_common(n_slots - (len(counts) > n_slots))]
    column_of = {node: node.place if node.place in shown else ELSEWHERE for node in nodes}
    counts = Counter(column_of.values())
    widths = {name: 1 for name in (ELSEWHERE, *(place.name for place in task.places)) if name in counts}
    for _ in range(n_slots - len(widths)):
        widths[max(widths, key=lambda place: counts[place] / widths[place] ** 2)] += 1
    ends = np.cumsum(list(widths.values())).tolist()
    return {
        place: range(end - widths[place], end) for place, end in zip(widths, ends, strict=True)
    }, column_of


def _place_lines(task: TaskResult, name: str, n_characters: int) -> list[str]:
    example = next((place.commonest for place in task.places if place.name == name), "")
    lines = wrap(
        name if len(name) <= n_characters else name.replace("+", " +"),
        n_characters,
        max_lines=3,
        placeholder="…",
    )
    lines += (
        [example if len(example) <= n_characters else f'{example[: n_characters - 2]}…"'] if example else []
    )
    return list(map(plain, lines))


def _cells(links: Sequence[Link], slots: Mapping[Node, range]) -> dict[Node, tuple[int, int]]:
    """Each node's slot and row. It is above its sources, and no lower than an earlier node of its place."""
    sources = defaultdict(list)
    for link in links:
        sources[link.receiver].append(link.source)
    cells: dict[Node, tuple[int, int]] = {}
    lowest = Counter[range]()
    for node in sorted(slots, key=lambda node: (node.depth, node.unit.index)):
        own = slots[node]
        below = [cells[source] for source in sources[node]]
        row = max([lowest[own], *(y + 1 for _, y in below)])
        row = max([row, *(y + 1 for _, y in cells.values() if node == OUTPUT)])
        while not (free := [x for x in own if (x, row) not in cells.values()]):
            row += 1
        wanted = fmean([(own.start + own.stop - 1) / 2] * 2 + [x for x, _ in below if x in own])
        # A node right above another hides the edges that pass between them.
        cells[node] = min(free, key=lambda x: abs(x - wanted) + 1.5 * ((x, row - 1) in cells.values())), row
        lowest[own] = row
    return cells


def _draw_links(ax: "Axes", links: Sequence[Link], at: Mapping[Node, Points], width: float) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.colors import to_rgba

    largest = max(abs(link.effect) for link in links) or 1.0
    middles = np.array(list(at.values()))
    curves = []
    for link in links:
        entry = _STYLES[link.side][-1]
        start, end = at[link.source] + (entry / 3, _BOX / 2), at[link.receiver] + (entry, -_BOX / 2)
        between = middles[(middles[:, 1] > start[1]) & (middles[:, 1] < end[1])]
        curves.append(_clearest_curve(start, end, between, width))
    for side, (_, colour, dashes, _) in reversed(_STYLES.items()):
        if own := [i for i, link in enumerate(links) if link.side == side]:
            colours = [to_rgba(colour, 0.3 if links[i].is_beyond else 1) for i in own]
            widths = [0.45 + 1.3 * np.sqrt(abs(links[i].effect) / largest) for i in own]
            lines = [curves[i] for i in own]
            ax.add_collection(
                LineCollection(lines, colors=colours, linewidths=widths, linestyles=[dashes], zorder=1)
            )
    crosses = [_clearest_point(curves, i, middles) for i, link in enumerate(links) if link.effect < 0]
    ax.plot(*np.reshape(crosses, (-1, 2)).T, **_AGAINST)


def _clearest_point(curves: Sequence[Points], number: int, nodes: Points) -> Points:
    """Where a mark on that curve is farthest from the others, and from the nodes, which would hide it."""
    own = curves[number][3:-3]
    others = np.concatenate([nodes, *curves[:number], *curves[number + 1 :]])
    is_hidden = np.all(np.abs(own[:, None] - nodes) < (_SLOT / 2, _BOX * 0.8), axis=-1).any(1)
    return own[np.argmax(np.linalg.norm(own[:, None] - others, axis=-1).min(1) * ~is_hidden)]


def _clearest_curve(start: Points, end: Points, nodes: Points, width: float) -> Points:
    """The cubic Bezier curve that passes behind fewest nodes, where it would seem to end, and bends least."""

    def curves(t: Points) -> Points:
        """Where each one is across, at these shares of the way up."""
        return (
            start[0] + t * (end[0] - start[0]) + _BENDS @ np.stack([3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t)])
        )

    t = np.linspace(0, 1, 30)
    across = curves(t)
    low, high = (curves((nodes[:, 1] + side * _BOX / 2 - start[1]) / (end[1] - start[1])) for side in (-1, 1))
    is_behind = np.abs((low + high) / 2 - nodes[:, 0]) < 0.42 * _SLOT + np.abs(high - low) / 2
    is_outside = (np.abs(across - width / 2) > width / 2 - 1).any(1)
    best = np.argmin(is_behind.sum(1) + 100 * is_outside + np.abs(_BENDS).sum(1) / 200)
    return np.column_stack([across[best], start[1] + t * (end[1] - start[1])])
