"""Why a mixture's router chose one expert over another."""

from dataclasses import dataclass

from graphs.schema.frames import Records


@dataclass(frozen=True)
class RouterTerm:
    name: str
    label: str
    value: float  # what it adds to the expert's logit, less what it adds to the rival's


@dataclass(frozen=True)
class RouterChoice:
    layer: int
    position: int
    expert: int
    rival: int
    logits: list[float]  # by expert
    weights: dict[int, float]  # of the chosen experts, the largest first
    margin: float  # the expert's logit less the rival's
    terms: Records[RouterTerm]  # by size. They add up to the margin

    @property
    def choice(self) -> tuple[int, int, int]:
        return self.layer, self.position, self.expert
