"""How every report writes positions, predictions and components."""

from collections.abc import Sequence

from attribution.cli.output import chance, signed
from graphs import Prediction
from graphs.schema.tokens import quote

_NEAR = 0.15  # of a change


def listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def estimated(steps: int, of_tokens: float, change: float | None) -> str:
    """How effects against a baseline were found. The tokens' own effects should add up to any `change`."""
    how = f"by gradients integrated over {steps} steps" if steps else "by the gradient on the prompt"
    if change is None:
        return how
    told = f"{how}. Those of the changed tokens add up to {signed(of_tokens)}"
    if abs(of_tokens - change) <= _NEAR * abs(change):
        return f"{told}, which is near the real {signed(change)}"
    remedy = "raise --steps" if steps else "try --estimate integrated"
    return f"{told}, which is far from the real {signed(change)}: {remedy}"
