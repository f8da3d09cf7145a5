"""Progress bars, on stderr."""

import sys

from tqdm.auto import tqdm


def progress(description: str, total: int, shown: bool = True, unit: str = "tokens") -> tqdm:
    """A log file gets a line now and then; a terminal or a notebook gets a moving bar."""
    is_log = not sys.stderr.isatty() and "ipykernel" not in sys.modules
    style = {
        "unit": f" {unit}",
        "unit_scale": unit == "tokens",
        "smoothing": 0.05,
        "mininterval": 20 if is_log else 0.2,
    }
    return tqdm(desc=description, total=total, disable=not (shown and total), **style)  # type: ignore[call-overload]
