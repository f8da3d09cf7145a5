"""Runs in which each edge carries its source's own write, or else the baseline's.

Every receiver reads a stream of its own: the baseline's, and the change of each source that it has an edge
from. The backward pass goes receiver by receiver, so autograd holds no sum over edges.
"""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from attribution.interventions.batches import BatchPass, Contrasted
from attribution.models.runner import ActivationEdit, Stream, run
from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.feedforward import MlpPass
from attribution.models.sublayers.norm import NO_NORM
from graphs.schema.wiring import SIDES, HeadSide, Wiring

Mask = Float[Tensor, "receiver source"]  # 1 for an edge of the circuit, and 0 for any other cell
Changes = Float[Tensor, "source batch position d_model"]  # each source's write, less the baseline's


def edge_mask(wiring: Wiring, numbers: NDArray[np.integer], like: Tensor) -> Mask:
    mask = np.zeros(wiring.exists.size, bool)
    mask[np.flatnonzero(wiring.exists)[numbers]] = True
    return torch.from_numpy(mask).view(wiring.exists.shape).to(like.device).to(like.dtype)


def head_changes(
    attention: Attention, z: Tensor, write: Stream, baseline: BatchPass, layer: int
) -> Float[Tensor, "head batch position d_model"]:
    """Each head's write less the baseline's, at the last positions. They add up to attention's change.

    A post-norm scales a head's write by its own run's denominator. The heads share evenly what that leaves.
    """
    n = z.shape[1]
    other = baseline.z[layer][:, -n:]
    if attention.post_norm is NO_NORM:
        return torch.einsum("bphe,hed->hbpd", z - other, attention.w_o)
    ours, theirs = (
        attention.post_norm.frozen(
            torch.einsum("bphe,hed->hbpd", side, attention.w_o), attention.output(side.flatten(-2))
        )
        for side in (z, other)
    )
    change = write - (baseline.after_attention(layer) - baseline.x[layer])[:, -n:]
    return ours - theirs + (change - (ours - theirs).sum(0)) / attention.n_heads


class EdgeRun(ActivationEdit):
    """One run of a batch. With no mask every edge is kept. Gradients need it to be made with them enabled."""

    def __init__(
        self, wiring: Wiring, batch: Contrasted, mask: Mask | None, towards_baseline: float = 0.0
    ) -> None:
        """The embeddings are moved that share of the way to the baseline's."""
        self._batch = batch
        self._mask = mask
        self._n_heads = wiring.n_heads
        self._wiring = wiring
        prompt, baseline = (side.x[0][:, batch.start :] for side in (batch.prompt, batch.baseline))
        x = prompt.lerp(baseline, towards_baseline)
        self.changes: Changes = x.new_empty(len(self._wiring.sources), *x.shape)
        self.changes[0] = x - baseline
        # Both are by depth: what a sublayer's receivers read, and its sources' changes as functions of that.
        self._read: dict[int, list[Tensor]] = {}
        self._written: dict[int, Tensor] = {}
        last = run(batch.transformer, x, [self], prefix=batch.prefix(batch.start)).output
        top = 2 * self._wiring.n_layers + 1
        self.values = batch.measure(self._reading(top, last, batch.baseline.x[-1])[0][0])

    def head_input(self, layer: int, side: HeadSide, x: Tensor) -> Tensor:
        read = self._reading(2 * layer + 1, x[..., 0, :], self._batch.baseline.x[layer])
        return read[SIDES.index(side)].movedim(0, -2)

    def mlp_input(self, layer: int, x: Stream) -> Stream:
        baseline = self._batch.baseline.mlp_input(layer, self._wiring.parallel)
        return self._reading(2 * layer + 2, x, baseline)[0][0]

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        layer = (depth - 1) // 2
        baseline = self._batch.baseline
        if isinstance(at, AttentionPass):
            attention = self._batch.transformer.blocks[layer].attention
            changes = head_changes(attention, at.z, write, baseline, layer)
        else:
            changes = (write - baseline.mlp[layer][:, self._batch.start :])[None]
        self._written.setdefault(depth, changes)  # an offloaded block is run again in the backward pass
        self.changes[self._sources(depth)] = changes.detach()
        return write.detach()

    def gradients(self, weights: Float[Tensor, "batch"]) -> Float[Tensor, "receiver batch position d_model"]:
        """Of the weighted sum of the values, by what each receiver reads. It can be called once."""
        found = self.changes.new_empty(len(self._wiring.receivers), *self.changes.shape[1:])
        top = 2 * self._wiring.n_layers + 1
        (found[-1:],) = torch.autograd.grad(self.values, self._read[top], weights)
        for depth in reversed(range(1, top)):
            later = slice(self._receivers(depth + 1 + (self._wiring.parallel and depth % 2)).start, None)
            written = self._written.pop(depth)
            if self._mask is None:
                of_written = found[later].sum(0).expand_as(written)
            else:
                of_written = torch.tensordot(self._mask[later, self._sources(depth)].T, found[later], 1)
            torch.cat(
                torch.autograd.grad(written, self._read[depth], of_written), out=found[self._receivers(depth)]
            )
        return found

    def _sources(self, depth: int) -> slice:
        """Those that are born at a depth."""
        layer, is_mlp = divmod(depth - 1, 2)
        first = 1 + layer * (self._n_heads + 1) + is_mlp * self._n_heads
        return slice(first, first + (1 if is_mlp else self._n_heads))

    def _receivers(self, depth: int) -> slice:
        """Those of the sublayer that writes at a depth. The logits come after the last."""
        layer, is_mlp = divmod(depth - 1, 2)
        n_inputs = len(SIDES) * self._n_heads
        first = layer * (n_inputs + 1) + is_mlp * n_inputs
        return slice(first, first + (1 if is_mlp or layer == self._wiring.n_layers else n_inputs))

    def _reading(self, depth: int, live: Stream, baseline: Stream) -> list[Tensor]:
        """What the receivers there read, with each side of the heads in a tensor of its own."""
        if depth not in self._read:
            rows = self._receivers(depth)
            if self._mask is None:
                read = live.expand(rows.stop - rows.start, -1, -1, -1)
            else:
                n_read = self._sources(depth - (self._wiring.parallel and not depth % 2)).start
                read = torch.tensordot(self._mask[rows, :n_read], self.changes[:n_read], 1)
                read += baseline[:, self._batch.start :]
            sides = read.split(self._n_heads)
            self._read[depth] = [side.detach().requires_grad_(torch.is_grad_enabled()) for side in sides]
        return self._read[depth]


def edge_effects(wiring: Wiring, batch: Contrasted, steps: int) -> Float[Tensor, "batch receiver source"]:
    """Each source's change, dotted with the gradient of what a receiver reads. Only edges' cells count.

    The gradient is integrated over that many steps between the embeddings, or with 0 is the prompt's own.
    """
    total: Tensor | float = 0.0
    for share in [(i + 0.5) / steps for i in range(steps)] or [0.0]:
        with torch.enable_grad():
            done = EdgeRun(wiring, batch, None, share)
        total = done.gradients(torch.ones_like(done.values) / max(steps, 1)).add_(total)
    return torch.einsum("rbpd,sbpd->brs", total, EdgeRun(wiring, batch, None).changes)
