"""What was patched, in words."""

from graphs.schema.patching import Patching
from graphs.wording.numbers import some

_NAMED = 8
_SWEPT = {
    "heads": "each head",
    "attention": "each layer's attention",
    "mlps": "each MLP",
    "stream": "the stream",
}
_DONORS = {"twin": "from the twin", "mean": "from the task's mean", "zero": "to zero"}


def described(found: Patching) -> str:
    swept = _SWEPT[found.each] if found.each else ""
    if swept and found.sides and not found.receivers:
        swept = f"the {' and '.join(found.sides)} of {swept}"
    if found.places or (swept and found.at and not found.sources):
        swept += f" at {'each place' if found.places else some(found.at, _NAMED)}"
    receivers = some(found.receivers, _NAMED) or (swept if found.sources else "")
    verb, donor = ("Restoring", "in the twin") if found.restore else ("Patching", _DONORS[found.donor])
    return (
        f"{verb} {some(found.sources, _NAMED) or swept} {donor}"
        + f", as read by {receivers} alone" * bool(receivers)
    )
