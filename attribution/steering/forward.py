"""The model's blocks with edits, on a stretch of positions, for a batch of scales and controls at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.attention import HeadInputs
from attribution.models.forward import finish, project
from attribution.models.layers import Projection
from attribution.models.model import Model
from attribution.steering.changes import Change
from attribution.steering.plan import Plan


@dataclass(frozen=True)
class EditedPass:
    model: Model
    plan: Plan
    changes: Mapping[int, Sequence[Change]]
    positions: Int[Tensor, "n"]
    length: int  # of the whole sequence, on which some rotary scalings depend
    variant: Int[Tensor, "batch"]
    strength: Float[Tensor, "batch"]  # 1 less the scale

    def stream(self, layer: int, x: Float[Tensor, "batch n d_model"]) -> Float[Tensor, "batch n d_model"]:
        """x_layer with its residual edits."""
        for change in self._on("residual", layer):
            x = x.clone()
            x[:, change.rows] += self._added(change)
        return x

    def inputs(self, layer: int, x: Float[Tensor, "batch n d_model"], past: HeadInputs | None) -> HeadInputs:
        """The heads' edited inputs, behind the earlier positions' keys and values."""
        inputs = project(self.model.transformer.blocks[layer], x, self.positions, self.length)
        sides: tuple[Projection, ...] = ("query", "key", "value")
        for side in sides:
            for change in self._on(side, layer):
                edited = getattr(inputs, side).clone()
                edited[:, :, change.rows] += self._projected(layer, side, change, x, inputs)
                inputs = replace(inputs, **{side: edited})
        return inputs if past is None else inputs.behind(past, int(self.positions[0]))

    def output(
        self, layer: int, x: Tensor, inputs: HeadInputs, clean: HeadInputs | None, rows: slice = slice(None)
    ) -> Float[Tensor, "batch row d_model"]:
        """x_{layer + 1}, before its edits, at these rows. `clean` is needed to freeze the other heads."""
        n = len(self.positions)
        if self.plan.freeze_others and clean is not None:  # clean queries and keys give the clean pattern
            free = torch.zeros(self.model.n_heads, 1, 1, dtype=torch.bool, device=x.device)
            free[[head.number for head in self.plan.heads if head.layer == layer]] = True
            query, key = inputs.query.where(free, clean.query[..., -n:, :]), inputs.key.where(free, clean.key)
            inputs = replace(inputs, query=query, key=key)
        gains = None
        for change in self._on("output", layer):
            gains = x.new_ones(len(x), n, self.model.n_heads) if gains is None else gains
            gains[:, change.rows] += (self.strength[:, None] * change.heads[self.variant])[:, None]
        seen = slice(inputs.key.shape[-2] - n + range(n)[rows].stop)
        inputs = HeadInputs(inputs.query[:, :, rows], inputs.key[:, :, seen], inputs.value[:, :, seen])
        block = self.model.transformer.blocks[layer]
        return finish(block, x[:, rows], inputs, None if gains is None else gains[:, rows]).output

    def _on(self, side: str, layer: int) -> list[Change]:
        return [change for change in self.changes.get(layer, ()) if change.side == side]

    def _added(self, change: Change) -> Float[Tensor, "batch row d_model"]:
        return self.strength[:, None, None] * change.vectors[self.variant]

    def _projected(
        self, layer: int, side: Projection, change: Change, x: Tensor, inputs: HeadInputs
    ) -> Float[Tensor, "batch head row d_head"]:
        """The denominators are from before the edit, so a score moves by exactly the edit's own terms."""
        block = self.model.transformer.blocks[layer]
        norm, attention = block.attention_norm, block.attention
        normed = norm.linear(self._added(change)) / norm.denominator(x[:, change.rows])
        added = attention.split(normed @ attention.projection(side).weight)
        if (head_norm := attention.head_norm(side)) is not None:
            added = head_norm.linear(added) / head_norm.denominator(inputs.unnormed[side][:, change.rows])
        if side != "value":
            added = attention.rotation(self.length)(added, self.positions[change.rows])
        return added.transpose(1, 2) * change.heads[self.variant, :, None, None]
