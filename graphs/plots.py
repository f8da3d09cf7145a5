"""Figures for a paper, by matplotlib. Each is drawn on `ax`, or a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphs.schema.ranking import largest
from graphs.schema.records import Component, Edge
from graphs.schema.sweeps import Sweep
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import printable, quote

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LABEL = 44  # characters


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    from matplotlib import pyplot  # slow to import

    ax = ax or pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plain(text: str) -> str:
    """matplotlib would read dollars as mathematics."""
    return printable(text).replace("$", r"\$")


def plot_sweep(sweep: Sweep, ax: "Axes | None" = None) -> "Axes":
    """What the graph explains against the scale, with its controls. For logits, the likeliest tokens."""
    ax = axes(ax, 6.4, 3.6)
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
            scales, np.median(controls, axis=1), "--", color="0.4", label=f"{name}, control and its range"
        )
        ax.fill_between(scales, controls.min(1), controls.max(1), color="0.4", alpha=0.15, linewidth=0)
    for of_kind in zip(*(run.other_controls for run in runs), strict=True):
        medians = np.array([control.value if sweep.traced else control.probability for control in of_kind])
        ax.plot(scales, medians, ":", color="0.4", label=f"{name}, {of_kind[0].kind}")
    frozen = ", other heads frozen" if sweep.freeze_others else ""
    ax.set(xlabel=f"scale (1 is the unmodified model{frozen})", ylabel=sweep.traced or "probability")
    if not sweep.traced:
        ax.set_ylim(bottom=0)
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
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
    ax = axes(ax, 9, 7.5)
    limit = float(np.abs(values).max()) or 1.0
    image = ax.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit)
    ax.set_yticks(range(len(labels[0])), labels[0], fontsize=8)
    ax.set_xticks(
        range(len(labels[1])), labels[1], fontsize=8, rotation=50, ha="right", rotation_mode="anchor"
    )
    versus = "" if matrix.versus is None else f", less {matrix.versus}"
    ax.set(title=f"Head {matrix.head}, attention {matrix.attention:.2f}", ylabel=f"query {matrix.query}")
    ax.set_xlabel(f"key {matrix.key}{versus}")
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="term")
    return ax


def _labels(components: Sequence[Component]) -> list[str]:
    texts = (c.name if c.label == c.kind else f"{c.name} {c.label}" for c in components)
    return [_plain(text if len(text) <= _LABEL else f"{text[: _LABEL - 3]}...") for text in texts]
