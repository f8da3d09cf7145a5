"""What a steering sweep found. A graph's file can hold any number of them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from graphs.schema.frames import as_html, frame
from graphs.schema.records import Prediction

if TYPE_CHECKING:
    import pandas

Side = Literal["query", "key", "value", "residual"]
Mode = Literal["scale", "set", "add", "twin"]
ControlKind = Literal["random", "another token", "active"]


@dataclass(frozen=True)
class AppliedEdit:
    """An edit as it was made. `value` is what it does at scale 0."""

    node: str  # a component at a position or a span, or a head
    label: str
    mode: Mode
    value: float
    side: Side | Literal["output"]
    heads: list[str]  # whose input or output it changes
    positions: list[int]  # of the prompt, where it changes something
    activations: list[float]  # there, in the clean pass
    counterpart_of: str | None = None  # the node that was followed to this one
    cosine: float | None = None  # between the two's decoders
    kind: str | None = None  # the component's, or `None` for a head's whole input or output


@dataclass(frozen=True)
class AttentionChange:
    head: str
    query: int
    key: int
    before: float
    after: float
    score_before: float
    score_after: float


@dataclass(frozen=True)
class Continuation:
    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class Control:
    """Runs at one scale with directions of one kind in the edits' place, at the same norm."""

    kind: ControlKind
    probability: float  # the median of `probabilities`
    logit: float  # the median too
    probabilities: list[float]
    value: float | None = None  # the median of what the graph explains, as in `SteeredRun`


@dataclass(frozen=True)
class SteeredRouting:
    """What the router does where the graph's expert is."""

    chosen: list[int]  # the strongest first
    margin: float  # the expert's logit less the one that it must pass. It is chosen if that is above 0
    control_margin: float | None  # the median with random directions


@dataclass(frozen=True)
class SteeredRun:
    scale: float
    probability: float  # of the graph's first target, or if it has none, of the likeliest token
    control: float | None  # the median of `controls`, if there are any
    controls: list[float]  # that probability with random directions of the same norm
    logit: float  # that target's, less the mean or the graph's `against`
    top: list[Prediction]
    attention: list[AttentionChange]
    continuation: Continuation | None
    control_logit: float | None = None  # the median of the controls' `logit`
    other_controls: list[Control] = field(default_factory=list)  # of the harder kinds
    value: float | None = None  # of what the graph explains, if the sweep names that as `traced`
    control_value: float | None = None  # the median of `control_values`
    control_values: list[float] = field(default_factory=list)
    routing: SteeredRouting | None = None  # if the graph explains an expert


@dataclass(frozen=True)
class Curve:
    """A token that is among the likeliest at some scale."""

    token: str
    token_id: int
    probabilities: list[float]  # one for each run


@dataclass(frozen=True)
class Sweep:
    edits: list[AppliedEdit]
    heads: list[str]  # edited or watched
    freeze_others: bool
    target: Prediction  # with its probability in the unmodified model
    runs: list[SteeredRun]
    curves: list[Curve]  # the target's comes first
    request: str  # that of the graph's provenance
    traced: str = ""  # what the graph explains, if that is a direction, a score, a node or a metric
    control_kinds: dict[ControlKind, str] = field(default_factory=dict)  # what each control puts in

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each scale, with a column of attention for each head and pair that is reported."""
        return frame(
            {
                "scale": run.scale,
                **({"value": run.value, "control_value": run.control_value} if self.traced else {}),
                **(vars(run.routing) if run.routing else {}),
                "probability": run.probability,
                "control": run.control,
                "logit": run.logit,
                "control_logit": run.control_logit,
                **{f"control_{c.kind.replace(' ', '_')}": c.probability for c in run.other_controls},
                "top_token": run.top[0].token,
                "top_probability": run.top[0].probability,
                **({} if run.continuation is None else {"continuation": run.continuation.text}),
                "attention": {f"{c.head}_{c.query}_{c.key}": c.after for c in run.attention},
            }
            for run in self.runs
        )

    def _repr_html_(self) -> str:
        return as_html(frame(self.edits)) + as_html(self.to_pandas())
