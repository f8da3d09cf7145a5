"""The maps and the curves of tasks and of patching. Each is drawn on `ax`, or on a new figure."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphs.plots.style import COLOURS, COLUMN_INCHES, Canvas, axes, in_style, legend_below, plain, set_title
from graphs.schema.patching import Patching
from graphs.schema.ranking import largest
from graphs.schema.softmax import Floats
from graphs.schema.tasks import Place, TaskResult
from graphs.wording.patching import described

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUMBERED = 20  # cells of a map
_NUMBERED_COLUMNS = 12  # a wider map has no room for numbers
_HEADS_BY_PLACE = 30
_TICKS = {"across": 20, "up": 32}
# By unit: the task's curve, and the label, the value and the error of each line.
_CURVES = {
    "heads": (
        "faithfulness",
        [("the top heads", "value", "error"), ("random heads", "random", "random_error")],
    ),
    "features": (
        "feature_faithfulness",
        [
            ("top, and the errors", "value", "error"),
            ("top alone", "alone", "alone_error"),
            ("random, and the errors", "random", "random_error"),
            ("random alone", "random_alone", "random_alone_error"),
        ],
    ),
    "edges": (
        "edge_faithfulness",
        [
            ("refined", "value", "error"),
            ("by gradients", "unrefined", "unrefined_error"),
            ("random edges", "random", "random_error"),
        ],
    ),
}


def _in_a_cell(value: float) -> str:
    """To two digits or one, if that takes no more than four characters."""
    rounded = [f"{value:.0f}"] if abs(value) >= 9.95 else [f"{value:.2g}", f"{value:.1g}"]
    texts = (re.sub(r"^(-?)0\.", r"\1.", text) for text in rounded)
    return next((text for text in texts if len(text) <= 4), "")


def _map(
    ax: Canvas,
    cells: Mapping[tuple[Any, Any], float],
    rows: Sequence[Any],
    columns: Sequence[Any],
    label: str,
    title: str,
    below: float = 0.0,
) -> "Axes":
    """A cell that was not measured is grey, so that it is not taken for zero. Labels take `below` inches."""
    from matplotlib import colormaps

    values: Floats = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])
    ax = axes(ax, below + max(2.4, 0.8 + 0.115 * min(len(rows), _TICKS["up"])))
    set_title(ax, title)
    limit = float(np.nanmax(np.abs(values))) or 1.0
    colours = colormaps["RdBu"].with_extremes(bad="0.75")
    image = ax.imshow(values, cmap=colours, vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    for cell in largest(np.nan_to_num(values).ravel(), _NUMBERED * (len(columns) <= _NUMBERED_COLUMNS)):
        row, column = divmod(int(cell), len(columns))
        value = values[row, column]
        if abs(value) > 0.05 * limit and (text := _in_a_cell(value)):
            colour = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(column, row, text, ha="center", va="center", color=colour)
    for set_ticks, names, way in ((ax.set_xticks, columns, "across"), (ax.set_yticks, rows, "up")):
        step = 1 + (len(names) - 1) // (16 if isinstance(names, range) else _TICKS[way])
        set_ticks(range(0, len(names), step), [plain(str(name)) for name in names[::step]])
    ax.figure.colorbar(image, ax=ax, label=label, aspect=35, pad=0.02)
    return ax


@in_style
def plot_head_effects(task: TaskResult, ax: Canvas = None) -> "Axes":
    """A task's mean effect of every head, by layer and head. The largest show their numbers."""
    cells = {(row.layer, row.number): row.effect for row in task.heads}
    n_layers, n_heads = np.max(list(cells), axis=0) + 1
    title = f"Mean effect of each head over {task.chosen_on:,} prompts"
    ax = _map(ax, cells, range(n_layers), range(n_heads), f"effect against the {task.baseline}", title)
    ax.set(xlabel="head", ylabel="layer")
    return ax


@in_style
def plot_patching(found: Patching, ax: Canvas = None) -> "Axes":
    """A sweep's mean effects, by layer and head or by layer and place. Of heads by place it has the first."""
    if not (sweep := found.sweep):
        raise ValueError("one patch has no map: sweep some (--each)")
    label = f"{'rise' if found.restore else 'fall'} in the metric"
    title = f"{described(found)}, on {len(found.prompts):,} prompt{'s' * (len(found.prompts) > 1)}"
    layers = range(1 + max(patch.layer for patch in sweep))
    if found.places:
        by_size = list(dict.fromkeys(patch.name for patch in found.leading(None)))[:_HEADS_BY_PLACE]
        heads = list(dict.fromkeys(patch.name for patch in sweep if patch.name in by_size))
        is_by_head = found.each == "heads"
        if is_by_head and len(heads) < len({patch.name for patch in sweep}):
            title += f": the {len(heads)} of most effect"
        cells = {(patch.name if is_by_head else patch.layer, patch.place): patch.effect for patch in sweep}
        labels = [_place_label(place, len(found.prompts)) for place in found.places]
        names = [place.name for place in found.places]
        ax = _map(
            ax, cells, heads if is_by_head else layers, names, label, title, 0.055 * max(map(len, labels))
        )
        ax.set_xticks(ax.get_xticks(), [labels[int(tick)] for tick in ax.get_xticks()], rotation=90)
        ax.set(xlabel="place", ylabel="head" if is_by_head else "layer")
    elif found.each == "heads":
        numbers = range(1 + max(patch.head or 0 for patch in sweep))
        ax = _map(
            ax, {(patch.layer, patch.head): patch.effect for patch in sweep}, layers, numbers, label, title
        )
        ax.set(xlabel="head", ylabel="layer")
    else:
        ax = axes(ax, 2.0)
        set_title(ax, title)
        errors = [patch.standard_error or 0.0 for patch in sweep]
        ax.bar(
            [patch.layer for patch in sweep], [patch.effect for patch in sweep], yerr=errors, color=COLOURS[0]
        )
        ax.axhline(0, color="0.2", linewidth=0.8)
        ax.locator_params("x", integer=True)
        ax.set(xlabel="layer", ylabel=label)
    return ax


def _place_label(place: Place, n_prompts: int) -> str:
    """With its commonest token. It says if there are others, and if some prompts lack the place."""
    others = " ..." * (place.tokens != place.commonest)
    return plain(
        f"[{place.name}] {place.commonest}{others}" + f" ({place.prompts})" * (place.prompts < n_prompts)
    )


@in_style
def plot_faithfulness(
    task: TaskResult, ax: Canvas = None, *, features: bool = False, edges: bool = False
) -> "Axes":
    """A task's faithfulness against the number of heads, `features` or `edges` kept, beside random ones."""
    unit = "edges" if edges else "features" if features else "heads"
    name, lines = _CURVES[unit]
    if not (points := getattr(task, name)):
        needs = {"heads": "", "features": "dictionaries and ", "edges": "--edges and "}[unit]
        raise ValueError(
            f"the task has no faithfulness curve for {unit}: run it with {needs}held-out prompts"
        )
    ax = axes(ax, 2.1)
    set_title(ax, f"The top {unit}, on {task.held_out:,} held-out prompts")
    ax.axhline(1, color="0.7", linewidth=0.8)
    ax.axhline(0, color="0.7", linewidth=0.8)
    sizes = [getattr(point, unit) for point in points]
    is_unrefined = edges and task.edge_ranking is not None and not task.edge_ranking.is_refined
    for (label, *fields), colour, marker in zip(lines[is_unrefined:], COLOURS, "os^v", strict=False):
        values, errors = np.array([[getattr(point, field) for field in fields] for point in points], float).T
        style: dict[str, Any] = (
            {"color": "0.5", "linestyle": "--"} if "random" in label else {"color": colour}
        )
        if not np.isnan(values).all():  # an earlier release judged no random circuits
            ax.errorbar(sizes, values, errors, marker=marker, label=label, **style)
    if named := [(len(one.members), one.value) for one in task.circuits if one.unit == unit]:
        ax.plot(*np.array(named, float).T, "D", color=COLOURS[2], label="a named circuit")
    ax.set_xscale("symlog", linthresh=1 if unit == "heads" else 10, linscale=0.3)
    ticks = sizes[:1]
    along = ax.xaxis.get_transform().transform
    for size in sizes[1:]:
        if along(size) - along(ticks[-1]) >= (along(sizes[-1]) - along(sizes[0])) * (len(str(size)) + 1) / 40:
            ticks.append(size)
    ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
    ax.minorticks_off()
    ax.set(xlabel=f"{unit} kept", ylabel="faithfulness")
    legend_below(ax)
    return ax


def curves_of(task: TaskResult) -> list[str]:
    """The units that it has a faithfulness curve for."""
    return [unit for unit, (name, _) in _CURVES.items() if getattr(task, name)]


@in_style
def plot_task(task: TaskResult) -> "Axes":
    """A new figure with the map of heads, and below it each curve. It returns the map's axes."""
    from matplotlib import pyplot

    units = curves_of(task)
    figure = pyplot.figure(figsize=(COLUMN_INCHES, 2.4 * (1 + len(units))), layout="constrained")
    first, *others = (part.add_subplot() for part in figure.subfigures(1 + len(units), squeeze=False).flat)
    for ax, unit in zip(others, units, strict=True):
        plot_faithfulness(task, ax, features=unit == "features", edges=unit == "edges")
    return plot_head_effects(task, first)
