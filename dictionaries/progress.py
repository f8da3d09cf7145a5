"""Progress bars, on stderr."""

import sys
from typing import Any

from tqdm.auto import tqdm


def style() -> dict[str, Any]:
    """A log file gets a line now and then; a terminal or a notebook gets a moving bar."""
    is_log = not sys.stderr.isatty() and "ipykernel" not in sys.modules
    return {"unit": " tokens", "unit_scale": True, "smoothing": 0.05, "mininterval": 20 if is_log else 0.2}


def progress(description: str, total: int) -> tqdm:
    return tqdm(desc=description, total=total, **style())
