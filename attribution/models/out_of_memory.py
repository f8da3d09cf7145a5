"""What to tell a user whose device has run out of memory. Nothing here imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager

REMEDY = (
    "the device ran out of memory: free some, or use --dtype bfloat16, a smaller --memory-gb or --max-nodes, "
    "--device-map auto or --device cpu"
)


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError for it, in other words on each device."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextmanager
def noting_remedy() -> Iterator[None]:
    """The error keeps its type, so that a caller who catches torch's still does. It is a decorator too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error) and REMEDY not in getattr(error, "__notes__", ()):
            error.add_note(REMEDY)
        raise
