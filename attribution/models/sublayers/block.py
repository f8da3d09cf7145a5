"""A block: attention and an MLP, one after the other or side by side."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.feedforward import Feedforward, MlpPass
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
    mlp: Feedforward
    parallel: bool = False  # the MLP reads the block's input, not the stream after attention

    def sizes(self, n: int) -> Sizes:
        return Sizes(*map(sum, zip(self.attention.sizes(n), self.mlp.sizes(n), strict=True)))

    def after_attention(self, at_output: Tensor, at_mlp_input: Tensor) -> Tensor:
        """A reading or a gradient of what attention writes. In a sequential block the MLP reads that too."""
        return at_output if self.parallel else at_output + at_mlp_input
