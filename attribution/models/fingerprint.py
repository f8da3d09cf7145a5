"""A model's identity. Dictionary folders and graphs store it, so what is hashed here must never change."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from attribution.models.sublayers.norm import NO_NORM
from attribution.models.transformer import Transformer

_SAMPLES_AN_AXIS = 256


def _weights(transformer: Transformer) -> Iterator[Tensor]:
    """In an order of our own, which does not depend on how transformers lays out its modules."""
    yield transformer.embedding.table
    if transformer.position_embedding is not None:
        yield transformer.position_embedding
    for block in transformer.blocks:
        attention = block.attention
        mlp = block.mlp
        inner = attention.query_norm, attention.key_norm
        for norm in (attention.norm, mlp.norm, *inner, attention.post_norm, mlp.post_norm):
            if norm is not NO_NORM:
                yield from (norm.weight, norm.bias)
        for linear in (
            attention.query,
            attention.key,
            attention.value,
            attention.output,
            *mlp.inputs,
            mlp.down,
        ):
            yield from (linear.weight, linear.bias)
    yield from (transformer.final_norm.weight, transformer.final_norm.bias, transformer.unembedding.table.T)


def fingerprints(transformer: Transformer) -> tuple[str, str]:
    """Hashes of an even grid of every weight, rounded so that float32 and bfloat16 copies agree.

    A cast to float16 on the way rounds a few entries differently, so the second is that of such a copy.
    """
    digests = {torch.float32: hashlib.sha256(), torch.float16: hashlib.sha256()}
    for weight in _weights(transformer):
        grid = weight[tuple(slice(None, None, max(1, size // _SAMPLES_AN_AXIS)) for size in weight.shape)]
        for dtype, digest in digests.items():
            bits = grid.cpu().float().to(dtype).bfloat16().contiguous().view(torch.int16)
            digest.update(repr(tuple(weight.shape)).encode())
            digest.update(bits.numpy().astype("<i2").tobytes())
    return digests[torch.float32].hexdigest()[:32], digests[torch.float16].hexdigest()[:32]
