"""Figures for a paper, by matplotlib. Each is drawn on `ax`, or a new figure, and returns the axes."""

import io
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from graphs.io.atomic import check_replaceable, write_output
from graphs.schema.components import Component
from graphs.schema.ranking import largest
from graphs.schema.records import Edge
from graphs.schema.sweeps import Sweep
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import printable, quote
from graphs.wording.reasons import named

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LINE = 30  # characters of a label, on each of its lines
_SIGNED = 0.1  # of the largest term. Those above it show their sign
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    from matplotlib import pyplot  # slow to import

    ax = ax or pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def check_figure_path(path: Path) -> None:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise ValueError(f"{path} names no image: end it in {', '.join(IMAGE_SUFFIXES)}")
    check_replaceable(path)


def save_figure(ax: "Axes", path: Path) -> None:
    from matplotlib import pyplot

    pyplot.close(ax.get_figure(root=True))
    check_figure_path(path)
    write_output(path, image_of(ax, path.suffix[1:].lower()))


def image_of(ax: "Axes", kind: str) -> bytes:
    """Its text stays text, in fonts that publishers take."""
    from matplotlib import rc_context

    figure = ax.get_figure(root=True)
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42, "savefig.bbox": "standard"}):
        figure.savefig(image := io.BytesIO(), format=kind, dpi=300)
    return image.getvalue()


def plain(text: str) -> str:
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
    name = "value" if sweep.traced else plain(quote(sweep.target.token))
    curves = [(quote(curve.token), np.array(curve.probabilities)[order]) for curve in sweep.curves]
    if sweep.traced:
        curves = [(name, np.array([run.value for run in runs]))]
    for i, ((label, values), colour) in enumerate(zip(curves, COLOURS, strict=False)):
        ax.plot(
            scales, values, "o-", color=colour, markersize=3, linewidth=1.2 if i else 2.4, label=plain(label)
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
    ax.set(title=plain(f"{edge.source} to {edge.target}"), xlabel=f"part of the weight {edge.weight:.4g}")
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
