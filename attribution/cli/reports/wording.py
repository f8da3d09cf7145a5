"""How every report writes positions, predictions and components."""

from collections.abc import Sequence

from attribution.cli.output import chance, signed
from graphs import Component, Prediction
from graphs.schema.tokens import quote

_NEAR = 0.15  # of a change


def place(tokens: Sequence[str], position: int) -> str:
    return f"{position} {quote(tokens[position])}"


def listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def described(name: str, label: str, kind: str) -> str:
    return name if label == kind else f"{name} {label}"


def named(component: Component) -> str:
    return described(component.name, component.label, component.kind)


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
