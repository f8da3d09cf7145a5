"""Which token each residual belongs to."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Places:
    """One row for each residual. Position 0 is the sink, and is never among them."""

    token: Int[Tensor, "n"]
    previous: Int[Tensor, "n"]
    position: Int[Tensor, "n"]

    @classmethod
    def of(cls, sequences: Int[Tensor, "batch length"]) -> "Places":
        """Every position after BOS, sequence by sequence."""
        position = torch.arange(1, sequences.shape[1], device=sequences.device).repeat(len(sequences))
        return cls(sequences[:, 1:].flatten(), sequences[:, :-1].flatten(), position)

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, rows: Tensor | slice) -> "Places":
        return Places(self.token[rows], self.previous[rows], self.position[rows])

    def to(self, device: torch.device) -> "Places":
        return Places(self.token.to(device), self.previous.to(device), self.position.to(device))
