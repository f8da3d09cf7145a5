"""Numbers as every report writes them. viewer/assets/words.js does the same for a page."""

from collections.abc import Sequence


def signed(value: float) -> str:
    """At least three significant digits, without an exponent where that is short."""
    size = abs(value)
    if size == 0:
        return "0"
    if size < 1e-3 or size >= 1e7:
        return f"{value:+.2e}"
    return f"{value:+.{next((d for d in range(5) if size >= 10 ** (2 - d)), 5)}f}"


def signed_or_dash(value: float | None) -> str:
    return "-" if value is None else signed(value)


def chance(probability: float) -> str:
    """At least two significant digits, however small."""
    if probability < 1e-3:
        return f"{probability:.1e}"
    return f"{probability:.3f}" if probability >= 0.01 else f"{probability:.4f}"


def with_error(value: float | None, error: float | None) -> str:
    """A signed mean, with any standard error to as many decimals."""
    text = signed_or_dash(value)
    if error is None:
        return text
    return f"{text} +- {error:.1e}" if "e" in text else f"{text} +- {error:.{len(text.partition('.')[2])}f}"


def share_with_error(value: float | None, error: float | None = None) -> str:
    return "-" if value is None else f"{value:z.2f}" + ("" if error is None else f" +- {error:.2f}")


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
