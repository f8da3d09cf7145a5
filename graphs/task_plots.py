"""The maps and the curves of tasks and of patching. Each is drawn on `ax`, or on a new figure."""

from collections.abc import Mapping, Sequence
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np

from graphs.plots import COLOURS, axes, plain
from graphs.schema.patching import Patching
from graphs.schema.ranking import largest
from graphs.schema.softmax import Floats
from graphs.schema.tasks import Place, TaskResult
from graphs.wording.patching import described

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUMBERED = 12  # cells of a map
_NUMBERED_COLUMNS = 16  # a wider map has no room for numbers
_HEADS_BY_PLACE = 30
_TICKS = 40
# By unit: the task's curve, and the label, the value and the error of each line.
_CURVES = {
    "heads": (
        "faithfulness",
        [("the top heads", "value", "error"), ("random heads", "random", "random_error")],
    ),
    "features": (
        "feature_faithfulness",
        [
            ("the top features, and the errors", "value", "error"),
            ("the top features alone", "alone", "alone_error"),
            ("random ones, and the errors", "random", "random_error"),
            ("random ones alone", "random_alone", "random_alone_error"),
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


def _map(
    ax: "Axes | None",
    cells: Mapping[tuple[Any, Any], float],
    rows: Sequence[Any],
    columns: Sequence[Any],
    label: str,
) -> "Axes":
    """A cell that was not measured is grey, so that it is not taken for zero."""
    from matplotlib import colormaps

    values: Floats = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])
    ax = axes(ax, 5.6, 4.6)
    limit = float(np.nanmax(np.abs(values))) or 1.0
    colours = colormaps["RdBu"].with_extremes(bad="0.75")
    image = ax.imshow(values, cmap=colours, vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    for cell in largest(np.nan_to_num(values).ravel(), _NUMBERED * (len(columns) <= _NUMBERED_COLUMNS)):
        row, column = divmod(int(cell), len(columns))
        if abs(value := values[row, column]) > 0.05 * limit:
            text = f"{value:.{2 if limit < 1 else 1 if limit < 10 else 0}f}"
            colour = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
    for set_ticks, names in ((ax.set_xticks, columns), (ax.set_yticks, rows)):
        step = 1 + len(names) // (20 if isinstance(names, range) else _TICKS)
        set_ticks(range(0, len(names), step), [plain(str(name)) for name in names[::step]], fontsize=8)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def plot_head_effects(task: TaskResult, ax: "Axes | None" = None) -> "Axes":
    """A task's mean effect of every head, by layer and head. The largest show their numbers."""
    cells = {(row.layer, row.number): row.effect for row in task.heads}
    n_layers, n_heads = np.max(list(cells), axis=0) + 1
    ax = _map(ax, cells, range(n_layers), range(n_heads), f"effect against the {task.baseline}")
    ax.set(xlabel="head", ylabel="layer", title=f"Mean effect over {task.chosen_on:,} prompts")
    return ax


def plot_patching(found: Patching, ax: "Axes | None" = None) -> "Axes":
    """A sweep's mean effects, by layer and head or by layer and place. Of heads by place it has the first."""
    if not (sweep := found.sweep):
        raise ValueError("one patch has no map: sweep some (--each)")
    label = f"{'rise' if found.restore else 'fall'} in the metric"
    layers = range(1 + max(patch.layer for patch in sweep))
    if found.places:
        by_size = list(dict.fromkeys(patch.name for patch in found.leading(None)))[:_HEADS_BY_PLACE]
        heads = list(dict.fromkeys(patch.name for patch in sweep if patch.name in by_size))
        is_by_head = found.each == "heads"
        cells = {(patch.name if is_by_head else patch.layer, patch.place): patch.effect for patch in sweep}
        ax = _map(ax, cells, heads if is_by_head else layers, [place.name for place in found.places], label)
        ticks = [found.places[int(tick)] for tick in ax.get_xticks()]
        labels = [_place_label(place, len(found.prompts)) for place in ticks]
        ax.set_xticks(ax.get_xticks(), labels, rotation=90)
        ax.set(xlabel="place", ylabel="head" if is_by_head else "layer")
    elif found.each == "heads":
        numbers = range(1 + max(patch.head or 0 for patch in sweep))
        ax = _map(ax, {(patch.layer, patch.head): patch.effect for patch in sweep}, layers, numbers, label)
        ax.set(xlabel="head", ylabel="layer")
    else:
        ax = axes(ax, 5.6, 3.2)
        errors = [patch.standard_error or 0.0 for patch in sweep]
        ax.bar(
            [patch.layer for patch in sweep], [patch.effect for patch in sweep], yerr=errors, color=COLOURS[0]
        )
        ax.axhline(0, color="0.2", linewidth=0.8)
        ax.locator_params("x", integer=True)
        ax.set(xlabel="layer", ylabel=label)
    title = f"{described(found)}, on {len(found.prompts):,} prompt{'s' * (len(found.prompts) > 1)}"
    ax.set_title(fill(plain(title), 50), fontsize=9)
    return ax


def _place_label(place: Place, n_prompts: int) -> str:
    """With its commonest token. It says if there are others, and if some prompts lack the place."""
    others = " ..." * (place.tokens != place.commonest)
    return plain(
        f"[{place.name}] {place.commonest}{others}" + f" ({place.prompts})" * (place.prompts < n_prompts)
    )


def plot_faithfulness(
    task: TaskResult, ax: "Axes | None" = None, *, features: bool = False, edges: bool = False
) -> "Axes":
    """A task's faithfulness against the number of heads, `features` or `edges` kept, beside random ones."""
    unit = "edges" if edges else "features" if features else "heads"
    name, lines = _CURVES[unit]
    if not (points := getattr(task, name)):
        needs = {"heads": "", "features": "dictionaries and ", "edges": "--edges and "}[unit]
        raise ValueError(
            f"the task has no faithfulness curve for {unit}: run it with {needs}held-out prompts"
        )
    ax = axes(ax, 5.6, 4.0)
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
            ax.errorbar(sizes, values, errors, marker=marker, markersize=4, label=label, **style)
    if named := [(len(one.members), one.value) for one in task.circuits if one.unit == unit]:
        ax.plot(*np.array(named, float).T, "D", color=COLOURS[2], label="a named circuit")
    ax.set_xscale("symlog", linthresh=1 if unit == "heads" else 10, linscale=0.3)
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes], fontsize=8, rotation=0 if unit == "heads" else 45)
    ax.minorticks_off()
    ax.set(xlabel=f"{unit} kept", ylabel="faithfulness", title=f"On {task.held_out:,} held-out prompts")
    ax.legend(frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2)
    return ax


def plot_task(task: TaskResult) -> "Axes":
    """A new figure with the map of heads and each curve that the task has. It returns the map's axes."""
    from matplotlib import pyplot

    units = [unit for unit, (name, _) in _CURVES.items() if getattr(task, name)]
    size = 5.2 * (1 + len(units)), 4.4
    _, ((first, *others),) = pyplot.subplots(
        1, 1 + len(units), figsize=size, layout="constrained", squeeze=False
    )
    for ax, unit in zip(others, units, strict=True):
        plot_faithfulness(task, ax, features=unit == "features", edges=unit == "edges")
    return plot_head_effects(task, first)
