"""A block: attention and an MLP, one after the other or side by side."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.sublayers.attention import Attention, AttentionPass, EditOfZ
from attribution.models.sublayers.mlp import Mlp, MlpPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.sublayers.sizes import Sizes


@dataclass(frozen=True)
class BlockPass:
    """One block on one input, with all that freezing it needs."""

    attention: AttentionPass
    mlp: MlpPass
    output: Float[Tensor, "... position d_model"]


@dataclass(frozen=True)
class Block:
    attention: Attention
    mlp: Mlp
    parallel: bool = False  # the MLP reads the block's input, not the stream after attention

    def sizes(self, n: int) -> Sizes:
        return Sizes(*map(sum, zip(self.attention.sizes(n), self.mlp.sizes(n), strict=True)))

    def forward(
        self,
        x: Float[Tensor, "... n d_model"],
        heads: HeadInputs | None = None,
        edit: EditOfZ | None = None,
        added: Float[Tensor, "... n d_model"] | None = None,
    ) -> BlockPass:
        """Runs the block, on a whole sequence unless `heads` gives the queries, keys and values.

        `edit` changes the heads' outputs, and `added` joins what attention writes.
        """
        if heads is None:
            length = x.shape[-2]
            heads = self.attention.head_inputs(x, torch.arange(length, device=x.device), length)
        attention = self.attention.forward(x, heads, edit)
        from_heads = attention.write if added is None else attention.write + added
        mlp = self.mlp.forward(x if self.parallel else x + from_heads)
        output = mlp.write + from_heads + x if self.parallel else mlp.input + mlp.write
        return BlockPass(attention, mlp, output)

    def after_attention(self, at_output: Tensor, at_mlp_input: Tensor) -> Tensor:
        """A reading or a gradient of what attention writes. In a sequential block the MLP reads that too."""
        return at_output if self.parallel else at_output + at_mlp_input
