"""How every report writes positions, predictions and components."""

from collections.abc import Sequence

from attribution.cli.output import chance
from graphs import Component, Prediction
from graphs.schema.tokens import quote


def place(tokens: Sequence[str], position: int) -> str:
    return f"{position} {quote(tokens[position])}"


def listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def described(name: str, label: str, kind: str) -> str:
    return name if label == kind else f"{name} {label}"


def named(component: Component) -> str:
    return described(component.name, component.label, component.kind)
