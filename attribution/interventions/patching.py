"""Activation patching, and its estimate by gradients, on a batch of prompts beside their baselines.

A prompt and its baseline are the same up to some position, so a changed run starts there and takes the
earlier keys and values from the prompt's own pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.integrated_gradients import integrated_gradients
from attribution.engine.objective import Measurement
from attribution.models.runner import ActivationEdit, Prefix, Stream, run
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer


@dataclass(frozen=True)
class BatchPass:
    """What each layer holds. A mean over prompts is kept in the same way."""

    x: Sequence[Stream]  # x_0..x_L
    z: Sequence[Float[Tensor, "batch position head d_head"]]
    mlp: Sequence[Stream]  # what each MLP writes
    heads: Sequence[HeadInputs]


@dataclass(frozen=True)
class BatchGradients:
    """They are zero at the positions before any prompt differs from its baseline."""

    x: Sequence[Stream]
    z: Sequence[Float[Tensor, "batch position head d_head"]]
    attention: Sequence[Stream]  # of what each block's attention writes
    steps: Sequence[int]  # these two are as in `Integration`
    is_open: Sequence[bool]

    def by_depth(self, row: int) -> dict[int, Float[Tensor, "position d_model"]]:
        """One prompt's."""
        even = {2 * layer: gradient[row] for layer, gradient in enumerate(self.x)}
        return even | {2 * layer + 1: gradient[row] for layer, gradient in enumerate(self.attention)}


def run_batch(transformer: Transformer, tokens: Int[Tensor, "batch position"]) -> BatchPass:
    last, records = run(
        transformer,
        tokens,
        record=lambda _, done: (done.attention.input, done.attention.z, done.mlp.write, done.attention.heads),
    )
    x, z, mlp, heads = zip(*records, strict=True)
    return BatchPass([*x, last], z, mlp, heads)


@dataclass(frozen=True)
class PatchHeads(ActivationEdit):
    """Gives some heads a donor's output at every position."""

    patched: Bool[Tensor, "layer head"]
    donor: Sequence[Float[Tensor, "batch position head d_head"]]

    def z(self, layer: int, z: Float[Tensor, "batch n head d_head"]) -> Float[Tensor, "batch n head d_head"]:
        return self.donor[layer][:, -z.shape[1] :].where(self.patched[layer, :, None], z)


def measure(
    transformer: Transformer, metrics: Sequence[Measurement], last: Float[Tensor, "batch d_model"]
) -> Float[Tensor, "batch"]:
    """Each prompt's own metric, from `x_L` at its last position."""
    logits = transformer.uncapped_logits(last).unbind()
    cap = transformer.unembedding.soft_cap
    return torch.stack([metric(row, cap) for metric, row in zip(metrics, logits, strict=True)])


@dataclass(frozen=True)
class Contrasted:
    """A batch of prompts, and their twins or the task's mean, which first differ at `start`."""

    transformer: Transformer
    metrics: Sequence[Measurement]
    prompt: BatchPass
    baseline: BatchPass
    start: int
    has_bare_sink: Bool[Tensor, "batch"]  # position 0 has a special token

    @cached_property
    def values(self) -> Float[Tensor, "2 batch"]:
        """The metric on the prompts and on their baselines."""
        return torch.stack([self._measure(side.x[-1]) for side in (self.prompt, self.baseline)])

    def gradients(self, steps: int | None, of_twins: bool) -> BatchGradients:
        """The metric's gradients, integrated towards the baselines."""
        prompt, baseline = (side.x[0][:, self.start :] for side in (self.prompt, self.baseline))
        ends = self.values
        if steps is None and not of_twins:  # a mean's embeddings do not give the mean of the later layers
            last, _ = run(self.transformer, baseline, prefix=self._prefix, only_last=True)
            ends = torch.stack([ends[0], self._measure(last)])
        means, taken, is_open = integrated_gradients(self._gradients_at, prompt, baseline, ends, steps)
        whole = [
            torch.cat([mean.new_zeros(len(mean), self.start, *mean.shape[2:]), mean], 1) for mean in means
        ]
        return BatchGradients(whole[::3], whole[1::3], whole[2::3], taken, is_open)

    def effects(self, gradients: BatchGradients) -> Float[Tensor, "batch position writer"]:
        """`g . (c - c_baseline)` of the embeddings, and then of each layer's heads and its MLP."""
        prompt = self.prompt
        baseline = self.baseline
        found = [(gradients.x[0] * (prompt.x[0] - baseline.x[0])).sum(-1, keepdim=True)]
        for layer, of_z in enumerate(gradients.z):
            found.append((of_z * (prompt.z[layer] - baseline.z[layer])).sum(-1))
            change = prompt.mlp[layer] - baseline.mlp[layer]
            found.append((gradients.x[layer + 1] * change).sum(-1, keepdim=True))
        return torch.cat(found, dim=-1)

    def patched(self, heads: Bool[Tensor, "layer head"]) -> Float[Tensor, "batch"]:
        """The metric in a real run, where these heads' outputs are the baseline's at every position."""
        first = int(heads.any(1).byte().argmax())
        x = self.prompt.x[first][:, self.start :]
        edit = PatchHeads(heads, self.baseline.z)
        last, _ = run(self.transformer, x, [edit], prefix=self._prefix, first_layer=first, only_last=True)
        return self._measure(last)

    @property
    def _prefix(self) -> Prefix:
        return Prefix(self.start, self.prompt.heads.__getitem__)

    def _measure(self, last: Stream) -> Float[Tensor, "batch"]:
        return measure(self.transformer, self.metrics, last[:, -1])

    @torch.enable_grad()
    def _gradients_at(self, rows: list[int], embeddings: Stream) -> tuple[Tensor, Sequence[Tensor]]:
        """For each layer, those of its input, of `z` and of what attention writes. Then that of `x_L`."""

        def of_rows(layer: int) -> HeadInputs:
            heads = self.prompt.heads[layer]
            key, value = (side[rows, :, : self.start] for side in (heads.key, heads.value))
            return replace(heads, key=key, value=value)  # a prefix has no use for the queries

        last, records = run(
            self.transformer,
            embeddings.detach().requires_grad_(),
            record=lambda _, done: (done.attention.input, done.attention.z, done.attention.write),
            prefix=Prefix(self.start, of_rows),
        )
        values = measure(self.transformer, [self.metrics[row] for row in rows], last[:, -1])
        return values.detach(), torch.autograd.grad(values.sum(), [*chain(*records), last])
