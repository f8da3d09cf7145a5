"""The result of `why`, which shows as its report."""

import os
from dataclasses import dataclass
from pathlib import Path

from graphs.io.atomic import write_output
from graphs.plots.style import check_figure_path
from graphs.plots.why import draw_why
from graphs.schema.why import Findings
from graphs.viewer.answer import for_notebook
from graphs.wording.why import report


def check_drawing_path(path: Path) -> None:
    if path.suffix.lower() != ".svg":
        raise ValueError(f"{path} is no SVG file, and the answer is drawn only as one: end it in .svg")
    check_figure_path(path)


@dataclass(frozen=True)
class Why(Findings):
    """Get one from `Tracer.why`. It prints as the command's report. Positions index `token_ids`."""

    def __str__(self) -> str:
        return "\n".join(report(self))

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Saves the prompt, with the leading heads as arcs over it, as an SVG file for a paper's column."""
        check_drawing_path(Path(path))
        write_output(Path(path), draw_why(self).encode())

    def _repr_html_(self) -> str:
        return for_notebook(self)
