"""A model's identity. Dictionary folders and graphs store it, so what is hashed here must never change."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from attribution.models.layers import Transformer

_SAMPLES_AN_AXIS = 256


def _weights(transformer: Transformer) -> Iterator[Tensor]:
    """In an order of our own, which does not depend on how transformers lays out its modules."""
    yield transformer.token_embedding
    if transformer.position_embedding is not None:
        yield transformer.position_embedding
    for block in transformer.blocks:
        attention, mlp = block.attention, block.mlp
        for norm in (block.attention_norm, block.mlp_norm):
            yield from (norm.gain, norm.bias)
        for linear in (
            attention.query,
            attention.key,
            attention.value,
            attention.output,
            *mlp.inputs,
            mlp.down,
        ):
            yield from (linear.weight, linear.bias)
    yield from (transformer.final_norm.gain, transformer.final_norm.bias, transformer.unembedding.weight)


def fingerprint(transformer: Transformer) -> str:
    """A hash of an even grid of every weight, rounded so that float32 and bfloat16 copies agree."""
    digest = hashlib.sha256()
    for weight in _weights(transformer):
        grid = weight[tuple(slice(None, None, max(1, size // _SAMPLES_AN_AXIS)) for size in weight.shape)]
        bits = grid.cpu().float().bfloat16().contiguous().view(torch.int16)
        digest.update(repr(tuple(weight.shape)).encode())
        digest.update(bits.numpy().astype("<i2").tobytes())
    return digest.hexdigest()[:32]
