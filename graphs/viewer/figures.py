"""The commands' own figures as a page holds them: an SVG, and the spots on it that can be clicked."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from graphs.analysis.edge_circuits import RankedEdges
from graphs.plots.circuit import plot_circuit
from graphs.plots.links import USUAL_EDGES, joined_edges, usual_size
from graphs.plots.prompts import plot_sweep
from graphs.plots.style import image_of
from graphs.plots.tasks import curves_of, plot_faithfulness, plot_head_effects, plot_patching
from graphs.schema.patching import Patching
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import GraphData
from graphs.schema.tasks import BasisName, TaskResult
from graphs.wording.patching import described
from graphs.wording.sweeps import edits_in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SIZES = (10, 20, 40, 80)  # of the circuits that are drawn, beside those of the curve
_MOST_EDGES = 200
_MEAN_GRAPHS: dict[BasisName, str] = {"writes": "the mean graph", "features": "the mean graph of features"}
_HEAD = (26, 11)  # the points that a head's box takes
_POINT = (9, 9)
_DRAWING = threading.Lock()  # matplotlib's settings belong to the whole process

Drawing = dict[str, Any]
Spot = tuple[object, Any, tuple[float, float] | None]  # its name, its middle, and its size if not one cell


def _drawing(
    title: str, plot: Callable[["Figure"], "Axes"], spots: Callable[["Axes"], Iterable[Spot]] = lambda _: ()
) -> Drawing:
    """A spot is its name and then its left, top, width and height, as shares of the picture's."""
    from matplotlib.figure import Figure  # slow to import. A server's thread may not use pyplot

    with _DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has fonts of its own
        ax = plot(figure := Figure())
        svg = image_of(ax, "svg").decode()
    to_shares = (ax.transData + figure.transFigure.inverted()).transform
    cell = abs(to_shares((1, 1)) - to_shares((0, 0)))
    boxes = []
    for name, middle, size in spots(ax):
        x, y = to_shares(middle)
        width, height = cell if size is None else size / (72 * figure.get_size_inches())
        boxes.append(
            [name, *(round(float(n), 4) for n in (x - width / 2, 1 - y - height / 2, width, height))]
        )
    return {
        "title": title,
        "svg": svg,
        "aspect": figure.get_figwidth() / figure.get_figheight(),
        "spots": boxes,
    }


def sweep_drawing(sweep: Sweep) -> Drawing:
    return _drawing(edits_in_words(sweep), partial(plot_sweep, sweep))


def patching_drawing(found: Patching) -> Drawing:
    cells = found.sweep if found.each == "heads" and not found.places else ()
    spots = [(f"{patch.layer}.{patch.head}", (patch.head, patch.layer), None) for patch in cells]
    return _drawing(described(found), partial(plot_patching, found), lambda _: spots)


def task_drawings(data: GraphData, task: TaskResult) -> dict[str, Any]:
    cells = [(row.head, (row.number, row.layer), None) for row in task.heads]
    heads = _drawing("The effect of each head", partial(plot_head_effects, task), lambda _: cells)
    return {
        "maps": [heads, *map(patching_drawing, data.patchings)],
        "curves": {unit: _curve(task, unit) for unit in curves_of(task)},
        "circuits": list(_circuits(data, task)),
    }


def _curve(task: TaskResult, unit: str) -> Drawing:
    points = task.edge_faithfulness if unit == "edges" else ()
    spots = [(point.edges, (point.edges, point.value), _POINT) for point in points if point.value is not None]
    plot = partial(plot_faithfulness, task, features=unit == "features", edges=unit == "edges")
    return _drawing(f"The faithfulness of the top {unit}", plot, lambda _: spots)


def _circuits(data: GraphData, task: TaskResult) -> Iterator[dict[str, Any]]:
    """Each kind of circuit that the task has, at several sizes, with the one that a page opens on."""

    def at_sizes(title: str, basis: BasisName | None, sizes: Iterable[int], usual: int) -> dict[str, Any]:
        def heads(ax: "Axes") -> Iterator[Spot]:
            return ((text.get_gid(), text.get_position(), _HEAD) for text in ax.texts if text.get_gid())

        def drawn(n: int) -> Drawing:
            plot = partial(plot_circuit, task, data.extent, n, basis)
            return _drawing(f"The circuit of {n} edges", plot, heads) | {"edges": n}

        return {"title": title, "usual": usual, "sizes": list(map(drawn, sorted({usual, *sizes})))}

    if task.edge_ranking is not None:
        ranked = RankedEdges(task, data.extent)
        sizes = {*_SIZES, *(point.edges for point in task.edge_faithfulness)}
        most = min(_MOST_EDGES, len(ranked.order))
        yield at_sizes("ranked edges", None, (n for n in sizes if 0 < n <= most), usual_size(ranked))
    for basis, title in _MEAN_GRAPHS.items():
        if most := len(joined_edges(task, basis)):
            yield at_sizes(title, basis, [min(most, _SIZES[1]), most], min(most, USUAL_EDGES))
