"""The Framework's two diagrams."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attribution.analysis.circuits.results import Composition
from graphs.plots.style import COLOURS, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from attribution.analysis.circuits.factored import FactoredMatrix


def plot_composition(scores: Sequence[Composition], top: int = 30, ax: "Axes | None" = None) -> "Axes":
    """Draws heads across and layers up, joined by the `top` scores above the baseline."""
    if not scores:
        raise ValueError("there is no composition to draw: choose heads that have an earlier layer")
    places = {
        name: (number, layer)
        for pair in scores
        for name, number, layer in zip((pair.source, pair.target), pair.numbers, pair.layers, strict=True)
    }
    n_heads, n_layers = np.max(list(places.values()), axis=0) + 1
    ax = axes(ax, 1.5 + 0.45 * n_layers, 2 + 0.45 * n_heads)
    drawn = sorted(scores, key=lambda pair: -pair.score)[:top]
    drawn = [pair for pair in drawn if pair.score > 0]
    for composition in drawn:
        size = composition.score / drawn[0].score
        ax.plot(
            *zip(places[composition.source], places[composition.target], strict=True),
            color=COLOURS[0],
            linewidth=4 * size,
            alpha=0.15 + 0.75 * size**2,
        )
    ax.plot(*zip(*places.values(), strict=True), "o", color="0.8", markersize=4, zorder=3)
    for name in {name for pair in drawn for name in (pair.source, pair.target)}:
        box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "0.4"}
        ax.text(
            places[name][0], places[name][1], name, ha="center", va="center", fontsize=7, bbox=box, zorder=4
        )
    title = (
        f"The {len(drawn)} strongest, up to {drawn[0].score:.3f}" if drawn else "None is above the baseline"
    )
    ax.set(xlabel="head", ylabel="layer", xticks=range(n_heads), yticks=range(n_layers), title=title)
    return ax


def plot_eigenvalues(matrix: "FactoredMatrix", ax: "Axes | None" = None) -> "Axes":
    """Draws eigenvalues in the complex plane. A copying or a matching circuit's lie to the right."""
    values = matrix.eigenvalues().numpy()
    ax = axes(ax, 4, 4.2)
    limit = 1.1 * float(np.abs(values).max()) or 1.0
    ax.axhline(0, color="0.8", linewidth=0.8)
    ax.axvline(0, color="0.8", linewidth=0.8)
    ax.scatter(
        values.real, values.imag, s=16, color=[COLOURS[bool(real < 0)] for real in values.real], zorder=3
    )
    ax.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal", xlabel="real", ylabel="imaginary")
    ax.set_title(f"Eigenvalues: positivity {matrix.positivity():+.2f}")
    return ax
