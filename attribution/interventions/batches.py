"""A batch of prompts beside their baselines, and the estimate of patching by gradients.

A prompt and its baseline are the same up to some position, so a changed run starts there and takes the
earlier keys and values from the prompt's own pass.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.blended_routing import Ends, blended, ends_of
from attribution.engine.integrated_gradients import integrated_gradients
from attribution.engine.objective import Measurement, logit_differences
from attribution.models.runner import Prefix, Stream, run
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer


@dataclass(frozen=True)
class BatchPass:
    """What each layer holds. A mean over prompts is kept in the same way."""

    x: Sequence[Stream]  # x_0..x_L
    z: Sequence[Float[Tensor, "batch position head d_head"]]
    mlp: Sequence[Stream]  # what each MLP writes
    heads: Sequence[HeadInputs]
    neurons: Mapping[int, Float[Tensor, "batch position d_mlp"]]  # of the layers that were asked for

    @property
    def n_bytes(self) -> int:
        """Queries, keys and values are each as large as `z`, and rotation makes a copy of two."""
        return sum(part.nbytes for part in (*self.x, *self.mlp)) + 6 * sum(z.nbytes for z in self.z)

    def after_attention(self, layer: int) -> Stream:
        return self.x[layer + 1] - self.mlp[layer]

    def mlp_input(self, layer: int, parallel: bool) -> Stream:
        return self.x[layer] if parallel else self.after_attention(layer)

    def zeros(self) -> "BatchPass":
        """The same shapes, in no memory. The heads' inputs stay, since no patch takes those."""

        def zero(like: Tensor) -> Tensor:
            return like.new_zeros(()).expand_as(like)

        x, z, mlp = (list(map(zero, part)) for part in (self.x, self.z, self.mlp))
        return BatchPass(x, z, mlp, self.heads, {layer: zero(own) for layer, own in self.neurons.items()})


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


def run_batch(
    transformer: Transformer, tokens: Int[Tensor, "batch position"], with_neurons: Container[int] = ()
) -> BatchPass:
    neurons = {}

    def record(layer: int, done: BlockPass) -> tuple[Stream, Tensor, Stream, HeadInputs]:
        if layer in with_neurons:
            neurons[layer] = transformer.blocks[layer].mlp.activations(done.mlp)
        return done.attention.input, done.attention.z, done.mlp.write, done.attention.heads

    last, records = run(transformer, tokens, record=record)
    x, z, mlp, heads = zip(*records, strict=True)
    return BatchPass([*x, last], z, mlp, heads, neurons)


def measure(
    transformer: Transformer, metrics: Sequence[Measurement], last: Float[Tensor, "... batch n d_model"]
) -> Float[Tensor, "... batch"]:
    """Each prompt's own metric, from `x_L` at its last positions. They all cover equally many."""
    read = last[..., -metrics[0].metric.span :, :]
    if all(metric.metric.measure == "logit" for metric in metrics):
        return _of_logits(transformer, metrics, read[..., 0, :])
    cap = transformer.unembedding.soft_cap
    values = [
        sum(part(logits[..., offset, :], cap) for offset, part in metric.parts.items())
        for metric, logits in zip(metrics, transformer.uncapped_logits(read).unbind(-3), strict=True)
    ]
    return torch.stack(cast(list[Tensor], values), dim=-1)


def _of_logits(
    transformer: Transformer, metrics: Sequence[Measurement], x: Float[Tensor, "... batch d_model"]
) -> Float[Tensor, "... batch"]:
    """A sum of logits is linear in the normed stream, and needs no pass over the vocabulary."""
    terms = [
        (row, token, weight)
        for row, metric in enumerate(metrics)
        for token, weight in zip(metric.metric.tokens, metric.metric.weights, strict=True)
    ]
    rows, tokens, weights = zip(*terms, strict=True)
    by_prompt = x.new_zeros(len(metrics), len(terms))
    by_prompt[list(rows), list(range(len(terms)))] = x.new_tensor(weights)
    vectors, biases = logit_differences(transformer, torch.tensor(tokens, device=x.device), None)
    return (transformer.final_norm(x) * (by_prompt @ vectors)).sum(-1) + by_prompt @ biases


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
        return torch.stack([self.measure(side.x[-1]) for side in (self.prompt, self.baseline)])

    def gradients(self, steps: int | None, of_twins: bool) -> BatchGradients:
        """The metric's gradients, integrated towards the baselines."""
        prompt, baseline = (side.x[0][:, self.start :] for side in (self.prompt, self.baseline))
        ends = self.values
        if steps is None and not of_twins:  # a mean's embeddings do not give the mean of the later layers
            last, _ = run(self.transformer, baseline, prefix=self.prefix(self.start), only_last=self.span)
            ends = torch.stack([ends[0], self.measure(last)])
        routers = [] if steps == 0 else ends_of(self.transformer, (prompt, baseline), self.prefix(self.start))
        means, taken, is_open = integrated_gradients(
            partial(self._gradients_at, routers), prompt, baseline, ends, steps
        )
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

    @property
    def span(self) -> int:
        """How many of the last positions the metrics read."""
        return self.metrics[0].metric.span

    def prefix(self, length: int) -> Prefix:
        return Prefix(length, self.prompt.heads.__getitem__)

    def measure(self, last: Stream) -> Float[Tensor, "... batch"]:
        return measure(self.transformer, self.metrics, last)

    @torch.enable_grad()
    def _gradients_at(
        self, routers: Ends, rows: list[int], embeddings: Stream
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """For each layer, those of its input, of `z` and of what attention writes. Then that of `x_L`."""

        def of_rows(layer: int) -> HeadInputs:
            heads = self.prompt.heads[layer]
            key, value = (side[rows, :, : self.start] for side in (heads.key, heads.value))
            return replace(heads, key=key, value=value)  # a prefix has no use for the queries

        last, records = run(
            blended(self.transformer, [logits[:, rows] for logits in routers]),
            embeddings.detach().requires_grad_(),
            record=lambda _, done: (done.attention.input, done.attention.z, done.attention.write),
            prefix=Prefix(self.start, of_rows),
        )
        values = measure(self.transformer, [self.metrics[row] for row in rows], last)
        return values.detach(), torch.autograd.grad(values.sum(), [*chain(*records), last])
