"""A plan's changes as an edit of a run, for a batch of scales and controls at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.interventions.steering.changes import Change, Site
from attribution.models.runner import ActivationEdit, Stream
from attribution.models.sublayers.attention import AttentionPass
from attribution.models.sublayers.feedforward import MlpPass
from attribution.models.sublayers.patterns import HeadInputs
from graphs.schema.names import Head
from graphs.schema.wiring import SIDES, HeadSide


@dataclass(frozen=True)
class SteeringEdit(ActivationEdit):
    clean: ForwardPass  # of the same tokens
    free: Sequence[Head] | None  # if every other head keeps its clean pattern
    changes: Mapping[int, Sequence[Change]]
    positions: Int[Tensor, "n"]  # the last of the sequence
    variant: Int[Tensor, "batch"]
    strength: Float[Tensor, "batch"]  # 1 less the scale

    def stream(self, layer: int, x: Stream) -> Stream:
        return self._with("residual", layer, x)

    def heads(self, layer: int, x: Stream, heads: HeadInputs) -> HeadInputs:
        for side in SIDES:
            for change in self._at(side, layer):
                edited = getattr(heads, side).clone()
                if change.goal is None:
                    edited[:, :, change.rows] += self._projected(layer, side, change, x, heads)
                else:
                    edited[:, :, change.rows] += self._towards_goal(change, edited[:, :, change.rows])
                heads = heads.with_side(side, edited)
        return heads if self.free is None else self._frozen(layer, heads, self.free)

    def z(self, layer: int, z: Float[Tensor, "batch n head d_head"]) -> Float[Tensor, "batch n head d_head"]:
        return z * self.gains(layer)[:, -z.shape[1] :, :, None] if self._at("output", layer) else z

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        return self._with("write", depth // 2, write) if depth % 2 else write

    def gains(self, layer: int) -> Float[Tensor, "batch n head"]:
        """What each head's output is multiplied by."""
        gains = self.strength.new_ones(
            len(self.variant), len(self.positions), self.clean.transformer.blocks.shape.n_heads
        )
        for change in self._at("output", layer):
            gains[:, change.rows] += (self.strength[:, None] * change.heads[self.variant])[:, None]
        return gains

    def _frozen(self, layer: int, heads: HeadInputs, free: Sequence[Head]) -> HeadInputs:
        """Clean queries and keys give the clean pattern."""
        clean = self.clean.block_pass(layer).attention.heads
        is_free = torch.zeros(len(clean.query), 1, 1, dtype=torch.bool, device=clean.query.device)
        is_free[[head.number for head in free if head.layer == layer]] = True
        last = slice(-len(self.positions), None)
        query = heads.query.where(is_free, clean.query[:, last])
        return replace(heads, query=query, key=heads.key.where(is_free, clean.key[:, last]))

    def _at(self, site: Site, layer: int) -> list[Change]:
        return [change for change in self.changes.get(layer, ()) if change.site == site]

    def _added(self, change: Change) -> Float[Tensor, "batch row d_model"]:
        return self.strength[:, None, None] * change.vectors[self.variant]

    def _with(self, site: Site, layer: int, x: Stream) -> Stream:
        """`x` with the changes at that site. It may have only the last positions."""
        if not (changes := self._at(site, layer)):
            return x
        added = x.new_zeros(len(x), len(self.positions), x.shape[2])
        for change in changes:
            added[:, change.rows] += self._added(change)
        return x + added[:, -x.shape[1] :]

    def _towards_goal(self, change: Change, now: Float[Tensor, "batch head row d_head"]) -> Tensor:
        """The step starts from the input as it is in this run, so scale 0 sets it whatever else is edited."""
        assert change.goal is not None
        is_edit = (self.variant == 0)[:, None, None, None]
        step = (change.goal - now).where(is_edit, change.vectors[self.variant, None])
        return step * (self.strength[:, None] * change.heads[self.variant])[:, :, None, None]

    def _projected(
        self, layer: int, side: HeadSide, change: Change, x: Tensor, inputs: HeadInputs
    ) -> Float[Tensor, "batch head row d_head"]:
        """A change to one input of the heads. With denominators frozen, a score moves by the edit's terms."""
        rows = change.rows
        unnormed = None if side == "value" else inputs.unnormed[side][:, rows]
        added = self.clean.block(layer).attention.part_of(
            side, self._added(change), x[:, rows], unnormed, self.positions[rows], self.clean.span.stop
        )
        return added * change.heads[self.variant, :, None, None]
