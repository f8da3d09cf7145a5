"""Figures for a paper, by matplotlib. Each is drawn on `ax`, or a new figure, and returns the axes."""

from collections.abc import Sequence
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from graphs.schema.components import Component
from graphs.schema.ranking import largest
from graphs.schema.records import Edge
from graphs.schema.sweeps import Sweep
from graphs.schema.tasks import TaskResult
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import printable, quote
from graphs.wording.reasons import named

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LINE = 30  # characters of a label, on each of its lines
_SIGNED = 0.1  # of the largest term. Those above it show their sign
_NUMBERED_HEADS = 12


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    from matplotlib import pyplot  # slow to import

    ax = ax or pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plain(text: str) -> str:
    """matplotlib would read dollars as mathematics."""
    return printable(text).replace("$", r"\$")


def _plain_lines(text: str) -> str:
    return fill(printable(text), _LINE).replace("$", r"\$")


def plot_sweep(sweep: Sweep, ax: "Axes | None" = None) -> "Axes":
    """What the graph explains against the scale, with its controls. For logits, the likeliest tokens."""
    ax = axes(ax, 4.2, 4.2)
    order = np.argsort([run.scale for run in sweep.runs])
    runs = [sweep.runs[i] for i in order]
    scales = [run.scale for run in runs]
    name = "value" if sweep.traced else _plain(quote(sweep.target.token))
    curves = [(quote(curve.token), np.array(curve.probabilities)[order]) for curve in sweep.curves]
    if sweep.traced:
        curves = [(name, np.array([run.value for run in runs]))]
    for i, ((label, values), colour) in enumerate(zip(curves, COLOURS, strict=False)):
        ax.plot(
            scales, values, "o-", color=colour, markersize=3, linewidth=1.2 if i else 2.4, label=_plain(label)
        )
    if runs[0].controls:
        controls = np.array([run.control_values if sweep.traced else run.controls for run in runs])
        ax.plot(
            scales,
            np.median(controls, axis=1),
            "--",
            color="0.4",
            label="random control, with range",
        )
        ax.fill_between(scales, controls.min(1), controls.max(1), color="0.4", alpha=0.15, linewidth=0)
    for of_kind, style in zip(
        zip(*(run.other_controls for run in runs), strict=True), (":", "-."), strict=False
    ):
        medians = np.array([control.value if sweep.traced else control.probability for control in of_kind])
        ax.plot(scales, medians, style, color="0.4", label=f"{of_kind[0].kind} control")
    frozen = ", other heads frozen" if sweep.freeze_others else ""
    ax.set(
        xlabel=f"scale (1 is the unmodified model{frozen})",
        ylabel=_plain_lines(sweep.traced or "probability"),
    )
    if not sweep.traced:
        ax.set_ylim(bottom=0)
    ax.legend(frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.45, -0.2), ncols=2)
    return ax


def plot_loadings(edge: Edge, top: int = 12, ax: "Axes | None" = None) -> "Axes":
    """An edge's parts as bars: the residual, the MLP, and its largest head loadings."""
    heads = sorted(edge.heads.items(), key=lambda item: -abs(item[1]))
    parts = {"residual": edge.residual, "MLP": edge.mlp, **{f"head {head}": x for head, x in heads[:top]}}
    if heads[top:]:
        parts["other heads"] = sum(loading for _, loading in heads[top:])
    ax = axes(ax, 5.6, 1.2 + 0.24 * len(parts))
    ax.barh(list(parts), list(parts.values()), color=[COLOURS[value < 0] for value in parts.values()])
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.set(title=_plain(f"{edge.source} to {edge.target}"), xlabel=f"part of the weight {edge.weight:.4g}")
    ax.invert_yaxis()
    return ax


def plot_terms(matrix: TermMatrix, top: int = 12, ax: "Axes | None" = None) -> "Axes":
    """A heat map of the `top` rows and columns by absolute size. The others are summed into one of each."""
    values = matrix.values
    labels = []
    for components in (matrix.queries, matrix.keys):
        order = largest(np.abs(values).sum(1), None)
        rest = [values[order[top:]].sum(0)] if len(order) > top else []
        values = np.array([*values[order[:top]], *rest]).T
        labels.append([*_labels([components[i] for i in order[:top]]), *["all others"] * len(rest)])
    # A row or a column is as large as the longest of its side's labels needs.
    height, width = (
        len(side) * 0.125 * (0.5 + max(label.count("\n") + 1 for label in side)) for side in labels
    )
    ax = axes(ax, 2.9 + width, 2.7 + height)
    limit = float(np.abs(values).max()) or 1.0
    image = ax.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    for row, column in np.argwhere(np.abs(values) > _SIGNED * limit):
        colour = "white" if abs(values[row, column]) > 0.6 * limit else "black"
        ax.text(column, row, "+-"[int(values[row, column] < 0)], ha="center", va="center", color=colour)
    ax.set_yticks(range(len(labels[0])), labels[0], fontsize=8)
    ax.set_xticks(range(len(labels[1])), labels[1], fontsize=8, rotation=90, multialignment="right")
    versus = "" if matrix.versus is None else f", less {matrix.versus}"
    twin = (
        ""
        if matrix.twin_attention is None
        else f", less its twin's terms (attention {matrix.twin_attention:.2f})"
    )
    ax.set_title(fill(f"Head {matrix.head}, attention {matrix.attention:.2f}{twin}", _LINE), fontsize=10)
    ax.set_ylabel(f"query {matrix.query}")
    ax.set_xlabel(f"key {matrix.key}{versus}")
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="term")
    return ax


def _labels(components: Sequence[Component]) -> list[str]:
    return [_plain_lines(named(component)) for component in components]


def plot_head_effects(task: TaskResult, ax: "Axes | None" = None) -> "Axes":
    """A task's mean effect of every head, by layer and head. The leading heads show their numbers."""
    cells = {(row.layer, row.number): row for row in task.heads}
    n_layers, n_heads = np.max(list(cells), axis=0) + 1
    effects = np.array([[cells[layer, head].effect for head in range(n_heads)] for layer in range(n_layers)])
    ax = axes(ax, 5.6, 4.6)
    limit = float(np.abs(effects).max()) or 1.0
    image = ax.imshow(effects, cmap="RdBu", vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    for (layer, head), row in list(cells.items())[:_NUMBERED_HEADS]:
        colour = "white" if abs(row.effect) > 0.6 * limit else "black"
        ax.text(
            head,
            layer,
            f"{row.effect:+.2f}",
            ha="center",
            va="center",
            fontsize=75 / max(n_heads, 12),
            color=colour,
        )
    ax.set(xlabel="head", ylabel="layer", title=f"Mean effect over {task.chosen_on:,} prompts")
    ax.set(xticks=range(0, n_heads, 1 + n_heads // 20), yticks=range(0, n_layers, 1 + n_layers // 20))
    ax.figure.colorbar(image, ax=ax, label=f"effect against the {task.baseline}")
    return ax


def plot_faithfulness(task: TaskResult, ax: "Axes | None" = None, *, features: bool = False) -> "Axes":
    """A task's faithfulness against the number of heads, or of `features`, that are kept."""
    unit = "features" if features else "heads"
    curves = {"the top heads": [(point.heads, point.value, point.error) for point in task.faithfulness]}
    if features:
        points = task.feature_faithfulness
        curves = {
            "the top features, and the errors": [
                (point.features, point.value, point.error) for point in points
            ],
            "the top features alone": [(point.features, point.alone, point.alone_error) for point in points],
        }
    if not any(curves.values()):
        needs = "dictionaries and held-out prompts" if features else "held-out prompts"
        raise ValueError(f"the task has no faithfulness curve for {unit}: run it with {needs}")
    ax = axes(ax, 5.6, 4.0)
    ax.axhline(1, color="0.7", linewidth=0.8)
    ax.axhline(0, color="0.7", linewidth=0.8)
    for (label, curve), colour, marker in zip(curves.items(), COLOURS, "os", strict=False):
        sizes, values, errors = np.array(curve, dtype=float).T
        ax.errorbar(sizes, values, errors, marker=marker, markersize=4, color=colour, label=label)
    named = [one for one in task.circuits if one.value is not None and (one.alone is not None) == features]
    if named:
        ax.plot(
            [len(circuit.members) for circuit in named],
            np.array([circuit.value for circuit in named]),
            "D",
            color=COLOURS[2],
            label="a named circuit",
        )
    ax.set_xscale("symlog", linthresh=10 if features else 1, linscale=0.3)
    ax.set_xticks(sizes, [f"{size:,.0f}" for size in sizes], fontsize=8, rotation=45 if features else 0)
    ax.minorticks_off()
    ax.set(xlabel=f"{unit} kept", ylabel="faithfulness", title=f"On {task.held_out:,} held-out prompts")
    ax.legend(frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)
    return ax


def plot_task(task: TaskResult) -> "Axes":
    """A new figure with the map of heads and each curve that the task has. It returns the map's axes."""
    from matplotlib import pyplot

    curves = [
        features
        for features, points in ((False, task.faithfulness), (True, task.feature_faithfulness))
        if points
    ]
    size = 5.2 * (1 + len(curves)), 4.4
    first, *others = pyplot.subplots(1, 1 + len(curves), figsize=size, layout="constrained", squeeze=False)[
        1
    ][0]
    for ax, features in zip(others, curves, strict=True):
        plot_faithfulness(task, ax, features=features)
    return plot_head_effects(task, first)
