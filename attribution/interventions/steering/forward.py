"""The model's blocks with edits, on a stretch of positions, for a batch of scales and controls at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.routes import SIDES
from attribution.interventions.steering.changes import Change, Site
from attribution.interventions.steering.plan import SteeringPlan
from attribution.models.model import Model
from attribution.models.sublayers.attention import Projection
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.patterns import HeadInputs


@dataclass(frozen=True)
class EditedPass:
    model: Model
    plan: SteeringPlan
    changes: Mapping[int, Sequence[Change]]
    positions: Int[Tensor, "n"]  # the last of the sequence
    variant: Int[Tensor, "batch"]
    strength: Float[Tensor, "batch"]  # 1 less the scale

    def stream(self, layer: int, x: Float[Tensor, "batch n d_model"]) -> Float[Tensor, "batch n d_model"]:
        """x_layer with its residual edits."""
        return self._with("residual", layer, x)

    def inputs(self, layer: int, x: Float[Tensor, "batch n d_model"], past: HeadInputs | None) -> HeadInputs:
        """The heads' edited inputs, behind the earlier positions' keys and values."""
        inputs = self.model.transformer.blocks[layer].attention.head_inputs(x, self.positions, self._length)
        for side in SIDES:
            for change in self._at(side, layer):
                edited = getattr(inputs, side).clone()
                if change.goal is None:
                    edited[:, :, change.rows] += self._projected(layer, side, change, x, inputs)
                else:
                    edited[:, :, change.rows] += self._towards_goal(change, edited[:, :, change.rows])
                inputs = replace(inputs, **{side: edited})
        return inputs if past is None else inputs.behind(past, int(self.positions[0]))

    def block(
        self, layer: int, x: Tensor, inputs: HeadInputs, clean: HeadInputs | None, rows: slice = slice(None)
    ) -> BlockPass:
        """The block's pass at these rows. `clean` is needed to freeze the other heads."""
        n = len(self.positions)
        if self.plan.freeze_others and clean is not None:  # clean queries and keys give the clean pattern
            free = torch.zeros(self.model.n_heads, 1, 1, dtype=torch.bool, device=x.device)
            free[[head.number for head in self.plan.heads if head.layer == layer]] = True
            query = inputs.query.where(free, clean.query[..., -n:, :])
            inputs = replace(inputs, query=query, key=inputs.key.where(free, clean.key))
        scaled = self.gains(layer)[:, rows, :, None].mul if self._at("output", layer) else None
        added = self._with("write", layer, torch.zeros_like(x))[:, rows] if self._at("write", layer) else None
        seen = slice(inputs.key.shape[-2] - n + range(n)[rows].stop)
        inputs = HeadInputs(inputs.query[:, :, rows], inputs.key[:, :, seen], inputs.value[:, :, seen])
        block = self.model.transformer.blocks[layer]
        return block.forward(x[:, rows], inputs, scaled, added)

    def gains(self, layer: int) -> Float[Tensor, "batch n head"]:
        """What each head's output is multiplied by."""
        gains = self.strength.new_ones(len(self.variant), len(self.positions), self.model.n_heads)
        for change in self._at("output", layer):
            gains[:, change.rows] += (self.strength[:, None] * change.heads[self.variant])[:, None]
        return gains

    @cached_property
    def _length(self) -> int:
        return int(self.positions[-1]) + 1

    def _at(self, site: Site, layer: int) -> list[Change]:
        return [change for change in self.changes.get(layer, ()) if change.site == site]

    def _added(self, change: Change) -> Float[Tensor, "batch row d_model"]:
        return self.strength[:, None, None] * change.vectors[self.variant]

    def _with(self, site: Site, layer: int, x: Float[Tensor, "batch n d_model"]) -> Tensor:
        for change in self._at(site, layer):
            x = x.clone()
            x[:, change.rows] += self._added(change)
        return x

    def _towards_goal(self, change: Change, now: Float[Tensor, "batch head row d_head"]) -> Tensor:
        """The step starts from the input as it is in this run, so scale 0 sets it whatever else is edited."""
        assert change.goal is not None
        is_edit = (self.variant == 0)[:, None, None, None]
        step = (change.goal - now).where(is_edit, change.vectors[self.variant, None])
        return step * (self.strength[:, None] * change.heads[self.variant])[:, :, None, None]

    def _projected(
        self, layer: int, side: Projection, change: Change, x: Tensor, inputs: HeadInputs
    ) -> Float[Tensor, "batch head row d_head"]:
        """A change to one input of the heads. With denominators frozen, a score moves by the edit's terms."""
        attention = self.model.transformer.blocks[layer].attention
        normed = attention.norm.frozen(self._added(change), x[:, change.rows])
        added = attention.split(attention.projection(side).linear(normed))
        if side != "value":
            added = attention.head_norm(side).frozen(added, inputs.unnormed[side][:, change.rows])
            added = attention.rotation(self._length)(added, self.positions[change.rows])
        return added.transpose(1, 2) * change.heads[self.variant, :, None, None]
