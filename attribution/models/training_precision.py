"""The model as training runs it: forwards only, with faster matrix products.

The stream, the norms, the biases and the attention stay in float32. So do the queries, keys and values,
because some models' scores are small differences of large numbers.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.transformer import Transformer, Unembedding
from dictionaries.products import prepared, product, rounded
from dictionaries.storage.manifest import Precision


@dataclass(frozen=True)
class _FastLinear(Linear):
    used: Float[Tensor, "d_out d_in"]  # the weight, as `product` takes it

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return product(x, self.used).add_(self.bias)


@dataclass(frozen=True, kw_only=True)
class _FastUnembedding(Unembedding):
    used: Float[Tensor, "vocabulary d_model"]  # the table, less `shared`
    shared: Float[Tensor, "d_model"] | None

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        logits = product(x, self.used)
        return logits if self.shared is None else logits.add_((x @ self.shared)[..., None])


def hurried(transformer: Transformer, precision: Precision) -> Transformer:
    def fast(linear: Linear, precision: Precision = precision) -> Linear:
        if linear.stored.dtype not in (linear.bias.dtype, getattr(torch, precision)):
            return linear  # a second copy of half-precision weights would take what they were meant to save
        return _FastLinear(linear.stored, linear.bias, prepared(linear.stored.T, precision))

    def block(exact: Block) -> Block:
        attention = replace(
            exact.attention,
            query=fast(exact.attention.query, "float32"),
            key=fast(exact.attention.key, "float32"),
            value=fast(exact.attention.value, "float32"),
            output=fast(exact.attention.output),
            fused=None,
        )
        mlp = replace(exact.mlp, inputs=tuple(map(fast, exact.mlp.inputs)), down=fast(exact.mlp.down))
        return replace(exact, attention=attention, mlp=mlp)

    blocks = transformer.blocks.converted(block)
    return replace(transformer, blocks=blocks, unembedding=_unembedding(transformer.unembedding, precision))


def _unembedding(exact: Unembedding, precision: Precision) -> Unembedding:
    """What all logits share may be near 100, which would leave bfloat16 no digits for their differences."""
    if exact.table.dtype != exact.bias.dtype:  # it is stored in half precision, and upcast piece by piece
        return exact
    shared = exact.mean_row if precision == "bfloat16" else None
    used = exact.table if shared is None else rounded(exact.table - shared, precision)
    return _FastUnembedding(exact.table, exact.bias, exact.soft_cap, used=used, shared=shared)
