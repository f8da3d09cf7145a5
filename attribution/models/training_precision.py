"""The model as training runs it: forwards only, with its large matrix products in bfloat16.

The stream, the norms, the biases and the attention stay in float32. So do the queries, keys and values,
because some models' scores are small differences of large numbers.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import Transformer, Unembedding
from dictionaries.products import product


@dataclass(frozen=True, kw_only=True)
class _RoundedLinear(Linear):
    used: Float[Tensor, "d_out d_in"]  # the weight in bfloat16

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return self._gained(product(x, self.used)).add_(self.bias)


@dataclass(frozen=True, kw_only=True)
class _RoundedUnembedding(Unembedding):
    used: Float[Tensor, "vocabulary d_model"]  # the table, less `shared`
    shared: Float[Tensor, "d_model"]

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return product(x, self.used).add_((x @ self.shared)[..., None])


def in_bfloat16(transformer: Transformer) -> Transformer:
    blocks = transformer.blocks.converted(lambda _, block: _block(block))
    return replace(transformer, blocks=blocks, unembedding=_unembedding(transformer.unembedding))


def _linear(exact: Linear) -> Linear:
    if exact.stored.dtype == torch.float16:  # a second copy would take what half precision was meant to save
        return exact
    return _RoundedLinear(exact.stored, exact.bias, exact.gain, used=exact.stored.T.bfloat16().contiguous())


def _block(exact: Block) -> Block:
    attention = replace(exact.attention, output=_linear(exact.attention.output))
    if isinstance(mlp := exact.mlp, Mlp):  # a second copy of every expert would be most of the model
        mlp = replace(mlp, inputs=tuple(map(_linear, mlp.inputs)), down=_linear(mlp.down))
    return replace(exact, attention=attention, mlp=mlp)


def _unembedding(exact: Unembedding) -> Unembedding:
    """What all logits share may be near 100, which would leave bfloat16 no digits for their differences."""
    if exact.table.dtype != exact.bias.dtype:  # it is stored in half precision, and upcast piece by piece
        return exact
    used = (exact.table - exact.mean_row).bfloat16()
    return _RoundedUnembedding(exact.table, exact.bias, exact.soft_cap, used=used, shared=exact.mean_row)
