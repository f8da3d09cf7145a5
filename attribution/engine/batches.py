"""Prompts of one length beside their baselines: their passes, gradients, and runs with heads patched.

A prompt and its baseline are the same up to some position, so a changed run starts there and takes the
earlier keys and values from the prompt's own pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attribution.engine.objective import Measurement
from attribution.models.sublayers.attention import EditOfZ
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer

Stream = Float[Tensor, "batch position d_model"]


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

    def by_depth(self, row: int) -> dict[int, Float[Tensor, "position d_model"]]:
        """One prompt's."""
        even = {2 * layer: gradient[row] for layer, gradient in enumerate(self.x)}
        return even | {2 * layer + 1: gradient[row] for layer, gradient in enumerate(self.attention)}


def run_batch(transformer: Transformer, tokens: Int[Tensor, "batch position"]) -> BatchPass:
    x = [transformer.embed(tokens, torch.arange(tokens.shape[1], device=tokens.device))]
    z = []
    mlp = []
    heads = []
    for done in transformer.passes(x[0]):
        x.append(done.output)
        z.append(done.attention.z)
        mlp.append(done.mlp.write)
        heads.append(done.attention.heads)
    return BatchPass(x, z, mlp, heads)


def measure(
    transformer: Transformer, metrics: Sequence[Measurement], last: Float[Tensor, "batch d_model"]
) -> Float[Tensor, "batch"]:
    """Each prompt's own metric, from `x_L` at its last position."""
    logits = transformer.uncapped_logits(last).unbind()
    cap = transformer.unembedding.soft_cap
    return torch.stack([metric(row, cap) for metric, row in zip(metrics, logits, strict=True)])


def midpoints(steps: int) -> list[float]:
    """How far from the prompt to its baseline each gradient is taken. With no steps, at the prompt."""
    return [(step + 0.5) / steps for step in range(steps)] or [0.0]


@dataclass(frozen=True)
class Contrasted:
    """A batch of prompts, and their twins or the task's mean, which first differ at `start`."""

    transformer: Transformer
    metrics: Sequence[Measurement]
    prompt: BatchPass
    baseline: BatchPass
    start: int

    @cached_property
    def values(self) -> Float[Tensor, "2 batch"]:
        """The metric on the prompts and on their baselines."""
        return torch.stack([self._measure(side.x[-1]) for side in (self.prompt, self.baseline)])

    def gradients(self, steps: int) -> BatchGradients:
        """The metric's gradients on the prompts, or their mean at `steps` points towards the baselines."""
        points = midpoints(steps)
        x = [torch.zeros_like(stream) for stream in self.prompt.x]
        z = [torch.zeros_like(mixed) for mixed in self.prompt.z]
        written = [torch.zeros_like(stream) for stream in self.prompt.mlp]
        for point in points:
            embeddings = self.prompt.x[0].lerp(self.baseline.x[0], point)[:, self.start :]
            for total, gradient in zip([*x, *z, *written], self._gradients_at(embeddings), strict=True):
                total[:, self.start :].add_(gradient, alpha=1 / len(points))
        return BatchGradients(x, z, written)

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
        for layer in range(first, len(heads)):
            taken = partial(self.baseline.z[layer][:, self.start :].where, heads[layer, :, None])
            x = self._rerun(layer, x, taken).output
        return self._measure(x)

    def _measure(self, last: Stream) -> Float[Tensor, "batch"]:
        return measure(self.transformer, self.metrics, last[:, -1])

    def _rerun(self, layer: int, x: Stream, edit: EditOfZ | None = None) -> BlockPass:
        block = self.transformer.blocks[layer]
        length = self.start + x.shape[1]
        heads = block.attention.head_inputs(x, torch.arange(self.start, length, device=x.device), length)
        return block.forward(x, heads.behind(self.prompt.heads[layer], self.start), edit)

    @torch.enable_grad()
    def _gradients_at(self, embeddings: Stream) -> Sequence[Tensor]:
        """Those of `x_0..x_L`, then of each `z`, and then of what each attention writes."""

        def step(layer: int, x: Stream) -> tuple[Tensor, ...]:
            done = self._rerun(layer, x)
            return done.output, done.attention.z, done.attention.write

        run: Callable[..., tuple[Tensor, ...]] = step
        if self.transformer.blocks.copied_bytes:  # autograd would hold a copy of every offloaded block
            run = partial(checkpoint, step, use_reentrant=False)
        x = [embeddings.detach().requires_grad_()]
        z = []
        written = []
        for layer in range(len(self.prompt.z)):
            output, mixed, write = run(layer, x[-1])
            written.append(write)
            x.append(output)
            z.append(mixed)
        return torch.autograd.grad(self._measure(x[-1]).sum(), [*x, *z, *written])
