"""A task's circuit as a figure for a paper's column: each head above its place, and each edge by its side.

All lengths are in points. A layout library would choose the columns itself, and here they are the places.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from textwrap import wrap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphs.analysis.edge_circuits import RankedEdges
from graphs.plots import COLOURS, plain
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, NodeName, whole_number
from graphs.schema.tasks import METRIC, TaskResult
from graphs.schema.wiring import EMBEDDINGS, LOGITS, SIDES, end_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN_INCHES = 3.25
MOST_EDGES = 1_000
_USUAL_EDGES = 40
_FONT = 7.0
_LINE = 8.5
_CHARACTER = 4.4  # the width of an average one
_SLOT = 32.0  # the width of a node, with its margins
_BOX = 10.0  # its height
_ROWS = (20.0, 34.0)  # the least and the most from one row to the next
_HEIGHT = 430.0  # of all rows, if that allows
_ELSEWHERE = "elsewhere"  # the column of the places that have no room for one of their own
_BENDS = np.array(
    list(product((0, 12, -12, 24, -24, 40, -40, 60, -60, 90, -90), repeat=2))
)  # of a curve's two controls
# By side: its name in the legend, its colour, its dashes, and where it enters its head.
_STYLES = {
    "query": ("query", COLOURS[1], "-", -6.0),
    "key": ("key", COLOURS[2], (0, (3.5, 1.2)), 0.0),
    "value": ("value", COLOURS[0], (0, (1, 1)), 6.0),
    None: ("other", "0.62", "-", 0.0),
}
_AGAINST: dict[str, Any] = {"marker": "x", "markersize": 4, "markeredgewidth": 0.9, "linestyle": ""}
Points = NDArray[np.float64]


class _Node(NamedTuple):
    unit: NodeName
    place: str

    @property
    def depth(self) -> float:
        return np.inf if self.unit == LOGITS else self.unit.depth

    @property
    def label(self) -> str:
        names = {Kind.MLP: f"MLP{self.unit.layer}", Kind.TOKEN: "embed"}
        return names.get(self.unit.kind) or end_name(self.unit)


class _Link(NamedTuple):
    source: _Node
    receiver: _Node
    side: str | None
    effect: float


def plot_circuit(
    task: TaskResult, extent: Extent, n_edges: int | None, inches: float, figure: "Figure | None" = None
) -> "Axes":
    from matplotlib import pyplot  # slow to import

    if n_edges is not None and not 1 <= whole_number(n_edges, "a number of edges") <= MOST_EDGES:
        raise ValueError(f"a drawing cannot have {n_edges} edges: give from 1 to {MOST_EDGES:,}")
    if not 2 <= inches <= 100:
        raise ValueError(f"a drawing cannot be {inches} inches wide: give from 2 to 100")
    links, title = _ranked(task, extent, n_edges) if task.edge_ranking else _of_mean_graph(task, n_edges)
    width = 72 * inches
    columns, column_of = _columns(task, links, int(width // _SLOT))
    slot = width / sum(map(len, columns.values()))
    labels = {
        place: _place_lines(task, place, int(slot * len(own) / _CHARACTER)) for place, own in columns.items()
    }
    bottom = _LINE * (max(map(len, labels.values())) + 2.2)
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
    ax.text(width / 2, height - 2, "\n".join(lines), ha="center", va="top", fontsize=_FONT)
    for number, (place, own) in enumerate(columns.items()):
        left, right = slot * own.start, slot * own.stop
        ax.fill_between([left, right], bottom, top, color=("0.95", "1")[number % 2], linewidth=0, zorder=0)
        ax.text(
            (left + right) / 2, bottom - 2, "\n".join(labels[place]), ha="center", va="top", fontsize=_FONT
        )
    _draw_links(ax, links, at, width)
    for node, (x, y) in at.items():
        box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "0.25", "linewidth": 0.5}
        box |= {} if node.unit.kind == Kind.HEAD else {"facecolor": "0.88", "edgecolor": "0.88"}
        ax.text(x, y, node.label, ha="center", va="center_baseline", fontsize=_FONT, bbox=box, zorder=3)
    for name, colour, dashes, _ in _STYLES.values():
        ax.plot([], [], color=colour, linestyle=dashes, linewidth=1.2, label=name)
    ax.plot([], [], color="0.2", label="negative", **_AGAINST)
    spacing: dict[str, Any] = {
        "borderaxespad": 0,
        "columnspacing": 0.8,
        "handlelength": 1.5,
        "handletextpad": 0.4,
    }
    ax.legend(loc="lower center", ncols=5, frameon=False, fontsize=_FONT, **spacing)
    return ax


def _ranked(task: TaskResult, extent: Extent, n_edges: int | None) -> tuple[list[_Link], str]:
    ranked = RankedEdges(task, extent)
    numbers = ranked.order[: n_edges or min(ranked.circuit_size, _USUAL_EDGES)].tolist()
    places = {row.unit.node: row.place for row in task.mlps} | {
        EMBEDDINGS: task.embedding_place,
        LOGITS: "last",
    }
    places |= {NodeName(Kind.HEAD, row.layer, index=row.number): row.place for row in task.heads}
    links = []
    for number in numbers:
        *ends, side = ranked.wiring[number]
        source, receiver = (_Node(end, places.get(end) or _ELSEWHERE) for end in ends)
        links.append(_Link(source, receiver, side, ranked.ranking.effects[number]))
    held = (
        f", with a faithfulness of {p.value:.2f}"
        for p in task.edge_faithfulness
        if p.edges == len(links) and p.value
    )
    return links, f"The first {len(links)} of {len(ranked.order):,} edges{next(held, '')}"


def _of_mean_graph(task: TaskResult, n_edges: int | None) -> tuple[list[_Link], str]:
    nodes = {node.name: _Node(node.unit.node, node.place) for node in task.nodes if node.basis == "writes"}
    nodes[METRIC] = _Node(LOGITS, "last")
    links = [
        _Link(nodes[e.source], nodes[e.target], e.through if e.through in SIDES else None, e.weight)
        for e in task.edges
        if e.basis == "writes"
    ][: n_edges or _USUAL_EDGES]
    if not links:
        raise ValueError("the task has no edges to draw: run it again with --edges, which adds them")
    return links, f"The {len(links)} largest edges of the mean graph"


def _columns(
    task: TaskResult, links: Sequence[_Link], n_slots: int
) -> tuple[dict[str, range], dict[_Node, str]]:
    """Each place's slots, and each node's column. Spare slots go to the places with most nodes."""
    nodes = list(dict.fromkeys(node for link in links for node in link[:2] if isinstance(node, _Node)))
    counts = Counter(node.place for node in nodes)
    shown = [place for place, _ in counts.most_common(n_slots - (len(counts) > n_slots))]
    column_of = {node: node.place if node.place in shown else _ELSEWHERE for node in nodes}
    counts = Counter(column_of.values())
    widths = {name: 1 for name in (_ELSEWHERE, *(place.name for place in task.places)) if name in counts}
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


def _cells(links: Sequence[_Link], slots: Mapping[_Node, range]) -> dict[_Node, tuple[int, int]]:
    """Each node's slot and row. It is above its sources, and no lower than an earlier node of its place."""
    sources = defaultdict(list)
    for link in links:
        sources[link.receiver].append(link.source)
    cells: dict[_Node, tuple[int, int]] = {}
    lowest = Counter[range]()
    for node in sorted(slots, key=lambda node: (node.depth, node.unit.index)):
        own = slots[node]
        below = [cells[source] for source in sources[node]]
        row = max([lowest[own], *(y + 1 for _, y in below)])
        row = max([row, *(y + 1 for _, y in cells.values() if node.unit == LOGITS)])
        while not (free := [x for x in own if (x, row) not in cells.values()]):
            row += 1
        wanted = fmean([(own.start + own.stop - 1) / 2] * 2 + [x for x, _ in below if x in own])
        # A node right above another hides the edges that pass between them.
        cells[node] = min(free, key=lambda x: abs(x - wanted) + 1.5 * ((x, row - 1) in cells.values())), row
        lowest[own] = row
    return cells


def _draw_links(ax: "Axes", links: Sequence[_Link], at: Mapping[_Node, Points], width: float) -> None:
    largest = max(abs(link.effect) for link in links) or 1.0
    for link in sorted(links, key=lambda link: link.side is not None):
        _, colour, dashes, entry = _STYLES[link.side]
        start, end = at[link.source] + (entry / 3, _BOX / 2), at[link.receiver] + (entry, -_BOX / 2)
        others = np.array([point for node, point in at.items() if node not in link[:2]]).reshape(-1, 2)
        curve = _clearest_curve(start, end, others, width)
        thickness = 0.45 + 1.3 * np.sqrt(abs(link.effect) / largest)
        ax.plot(*curve.T, color=colour, linestyle=dashes, linewidth=thickness, zorder=1)
        if link.effect < 0:
            ax.plot(*curve[len(curve) * 3 // 4], color=colour, **_AGAINST)


def _clearest_curve(start: Points, end: Points, nodes: Points, width: float) -> Points:
    """The cubic Bezier curve that passes behind fewest nodes, where it would seem to end, and bends least."""
    t = np.linspace(0, 1, 60)
    curves = np.repeat((start + t[:, None] * (end - start))[None], len(_BENDS), axis=0)
    curves[..., 0] += _BENDS @ np.stack([3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t)])
    is_behind = np.all(np.abs(curves[:, :, None] - nodes) < (0.42 * _SLOT, 0.65 * _BOX), axis=-1)
    is_outside = (np.abs(curves[..., 0] - width / 2) > width / 2 - 1).any(1)
    return curves[
        np.argmin(np.any(is_behind, axis=1).sum(1) + 100 * is_outside + np.abs(_BENDS).sum(1) / 200)
    ]
