"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    """The rotations for one sequence length. They turn the first `d_rotary` coordinates of a head."""

    cos: Float[Tensor, "position d_rotary"]
    sin: Float[Tensor, "position d_rotary"]
    quarter_turn: Callable[[Tensor], Tensor]  # the model's own, since it decides which coordinates pair up

    def __call__(
        self, x: Float[Tensor, "... n head d_head"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n head d_head"]:
        d_rotary = self.cos.shape[-1]
        if not d_rotary:
            return x
        positions = positions.to(self.cos.device)
        # Two steps, because MPS cannot move a tensor and make it float64 in one.
        cos = self.cos[positions, None].to(x.device).to(x.dtype)
        sin = self.sin[positions, None].to(x.device).to(x.dtype)
        turned, rest = x.split([d_rotary, x.shape[-1] - d_rotary], dim=-1)
        return torch.cat([turned * cos + self.quarter_turn(turned) * sin, rest], dim=-1)

    def to(self, device: torch.device) -> "Rotation":
        return Rotation(self.cos.to(device), self.sin.to(device), self.quarter_turn)

    def transposed(self) -> "Rotation":
        return Rotation(self.cos, -self.sin, self.quarter_turn)


def no_rotation(length: int) -> Rotation:
    return Rotation(torch.empty(length, 0), torch.empty(length, 0), lambda x: x)
