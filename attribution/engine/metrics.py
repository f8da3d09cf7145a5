"""Metrics as differentiable functions of the logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.sublayers.tiles import soft_capped
from graphs.schema.metrics import Metric

OfLogits = Callable[[Float[Tensor, "vocabulary"]], Float[Tensor, ""]]


@dataclass(frozen=True, eq=False)
class Measurement:
    """A metric that can be run. `function` is the user's, if the metric is no weighted sum."""

    metric: Metric
    function: OfLogits | None = None

    @property
    def is_runnable(self) -> bool:
        """False for a function's record that was read from a file."""
        return self.metric.measure != "function" or self.function is not None

    def __call__(self, uncapped: Float[Tensor, "... vocabulary"], cap: float | None) -> Float[Tensor, "..."]:
        """A logit is taken before any soft cap and less the mean, as in every graph of logits."""
        if self.metric.measure == "logit":
            values = uncapped - uncapped.mean(-1, keepdim=True)
        else:
            values = soft_capped(uncapped, cap)
        if self.function is not None:
            rows = [self.function(row.clone()).reshape(()) for row in values.reshape(-1, values.shape[-1])]
            return torch.stack(rows).to(values).view(values.shape[:-1])
        if self.metric.measure != "logit":
            values = values.softmax(-1) if self.metric.measure == "probability" else values.log_softmax(-1)
        return values[..., self.metric.tokens] @ values.new_tensor(self.metric.weights)
