"""What was patched, in words."""

from collections.abc import Sequence

from graphs.schema.patching import Patching

_NAMED = 8
_SWEPT = {
    "heads": "each head",
    "attention": "each layer's attention",
    "mlps": "each MLP",
    "stream": "the stream",
}
_DONORS = {"twin": "from the twin", "mean": "from the task's mean", "zero": "to zero"}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else "")


def described(found: Patching) -> str:
    swept = _SWEPT[found.each] if found.each else ""
    if swept and found.sides and not found.receivers:
        swept = f"the {' and '.join(found.sides)} of {swept}"
    if found.places or (swept and found.at and not found.sources):
        swept += f" at {'each place' if found.places else _some(found.at)}"
    receivers = _some(found.receivers) or (swept if found.sources else "")
    verb, donor = ("Restoring", "in the twin") if found.restore else ("Patching", _DONORS[found.donor])
    return f"{verb} {_some(found.sources) or swept} {donor}" + f", as read by {receivers} alone" * bool(
        receivers
    )
