"""What all figures share: the width of a paper's column, text of 7 points, and how they are saved."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any, TypeAlias

from graphs.io.atomic import check_replaceable, write_output
from graphs.schema.tokens import left_to_right, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN_INCHES = 3.25
FONT = 7.0
_TITLE_CHARACTERS = 52  # that fit a column
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["font.size", "axes.titlesize", "axes.labelsize", "figure.titlesize"], FONT),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], FONT),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.5),
    "axes.formatter.use_mathtext": False,  # whose exponents would be smaller
    "legend.frameon": False,
    "lines.linewidth": 1.0,
    "lines.markersize": 3,
    "figure.dpi": 150,
    "savefig.bbox": "standard",
    "svg.fonttype": "none",
    "svg.hashsalt": "qktrace",
    "pdf.fonttype": 42,
}

Canvas: TypeAlias = "Axes | Figure | None"  # axes to draw on, an empty figure to fill, or a new figure


@contextmanager
def _styled() -> Iterator[None]:
    """matplotlib's own context would also undo what a notebook sets up when its first figure is made."""
    from matplotlib import rcParams  # slow to import

    earlier = {name: rcParams[name] for name in _STYLE}
    rcParams.update(_STYLE)
    try:
        yield
    finally:
        rcParams.update(earlier)


in_style = _styled()  # a decorator, which starts afresh on each call


def axes(canvas: Canvas, height: float, width: float = COLUMN_INCHES) -> "Axes":
    """The sizes are in inches, and are those of a figure that has no axes yet."""
    from matplotlib import pyplot
    from matplotlib.figure import Figure

    ax = canvas or pyplot.figure()
    if isinstance(ax, Figure):
        ax.set_size_inches(width, height)
        ax.set_layout_engine("constrained")
        ax = ax.add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_title(ax: "Axes", text: str) -> None:
    """Over the whole figure if that has nothing else, so that long labels do not push it off the edge."""
    (ax.figure.suptitle if len(ax.figure.axes) == 1 else ax.set_title)(plain(text, _TITLE_CHARACTERS))


def legend_below(ax: "Axes") -> None:
    """Beneath the axes and their labels, however tall they are."""
    from matplotlib.transforms import ScaledTranslation

    below = ax.transAxes + ScaledTranslation(0, -3 * FONT / 72, ax.figure.dpi_scale_trans)
    ax.legend(loc="upper center", bbox_to_anchor=(0.45, 0), bbox_transform=below, ncols=2, columnspacing=1.0)


def plain(text: str, width: int | None = None) -> str:
    """In lines of that many characters. matplotlib would read dollars as mathematics."""
    text = left_to_right(printable(text))
    return (fill(text, width) if width else text).replace("$", r"\$")


def check_figure_path(path: Path) -> None:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise ValueError(f"{path} names no image: end it in {', '.join(IMAGE_SUFFIXES)}")
    check_replaceable(path)


def save_figure(ax: "Axes", path: Path) -> None:
    from matplotlib import pyplot

    pyplot.close(ax.get_figure(root=True))
    check_figure_path(path)
    write_output(path, image_of(ax, path.suffix[1:].lower()))


@in_style
def image_of(ax: "Axes", kind: str) -> bytes:
    """Its text stays text, in fonts that publishers take. The same figure gives the same SVG."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    metadata = {"Date": None} if kind == "svg" else None
    figure.savefig(image := io.BytesIO(), format=kind, dpi=300, metadata=metadata)
    return image.getvalue()
