"""A model's identity. Dictionary folders and graphs store it, so what is hashed here must never change."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from attribution.models.families.reader import stored
from attribution.models.sublayers.experts import Experts
from attribution.models.sublayers.norm import NO_NORM
from attribution.models.transformer import Transformer
from dictionaries.storage.manifest import ROUNDED

_SAMPLES_AN_AXIS = 256
_PIECE = 2**19  # entries that are cast and hashed at a time
# Of a config, those that no part of the engine shows.
_SETTINGS = {
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "no_rope_layers",
    "swiglu_limit",
    "rotary_dim",
    "rotary_base",
}
_HALVES = (torch.bfloat16, torch.float16)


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
        for linear in (attention.query, attention.key, attention.value, attention.output):
            yield from (linear.stored, linear.bias)
        yield from mlp.tensors()
    yield from (transformer.final_norm.weight, transformer.final_norm.bias, transformer.unembedding.table.T)


def sampled_fingerprints(transformer: Transformer) -> tuple[str, str]:
    """Hashes of an even grid of every weight, which is all that files of the first release know a model by.

    They are rounded so that float32 and bfloat16 copies agree.
    A cast to float16 on the way rounds a few entries differently, so the second is that of such a copy.
    """
    digests = {torch.float32: hashlib.sha256(), torch.float16: hashlib.sha256()}
    for weight in _weights(transformer):
        grid = weight[tuple(slice(None, None, max(1, size // _SAMPLES_AN_AXIS)) for size in weight.shape)]
        grid = grid.contiguous().cpu().float()
        for dtype, digest in digests.items():
            bits = grid.to(dtype).bfloat16().view(torch.int16)
            digest.update(repr(tuple(weight.shape)).encode())
            digest.update(bits.numpy().astype("<i2").tobytes())
    return digests[torch.float32].hexdigest()[:32], digests[torch.float16].hexdigest()[:32]


def _stored_weights(transformer: Transformer) -> Iterator[Tensor]:
    """Every weight in its stored layout, so that none has to be transposed to be read."""
    unembedding = transformer.unembedding
    yield transformer.embedding.table
    if not torch.equal(unembedding.table, transformer.embedding.table):
        yield unembedding.table
    if transformer.position_embedding is not None:
        yield transformer.position_embedding
    if (norm := transformer.embedding.norm) is not NO_NORM:
        yield from (norm.weight, norm.bias)
    yield from (transformer.final_norm.weight, transformer.final_norm.bias, unembedding.bias)
    for block in transformer.blocks.modules:
        for name in sorted(name for name, _ in block.named_parameters(remove_duplicate=False)):
            owner, _, leaf = name.rpartition(".")
            yield stored(block.get_submodule(owner), leaf)


def _pieces(transformer: Transformer) -> Iterator[Tensor]:
    return (piece for weight in _stored_weights(transformer) for piece in weight.flatten().split(_PIECE))


def _is_exact_in(transformer: Transformer, dtype: torch.dtype) -> bool:
    others = (piece for piece in _pieces(transformer) if piece.dtype != dtype)
    return all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in others)


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().flatten().view(torch.uint8).numpy().data


class WeightHashes(NamedTuple):
    """Of every entry of every weight."""

    by_precision: tuple[str, ...]  # for each that the model may be loaded in; `same_weights` compares them
    fingerprint: str  # in bfloat16, and so the same for a float32 copy


def weight_hashes(transformer: Transformer) -> WeightHashes:
    """The hash in a precision that changes some entry is marked as rounded."""
    exact = [dtype for dtype in _HALVES if _is_exact_in(transformer, dtype)] or [torch.float32]
    hashes = {dtype: xxhash.xxh3_128() for dtype in (*exact, *_HALVES)}
    for piece in _pieces(transformer):
        for dtype, running in hashes.items():
            running.update(bytes_of(piece.to(dtype)))
    by_precision = (
        f"{ROUNDED * (dtype not in exact)}{str(dtype).removeprefix('torch.')}:{running.hexdigest()}"
        for dtype, running in hashes.items()
    )
    return WeightHashes(tuple(by_precision), hashes[torch.bfloat16].hexdigest())


def engine_settings(transformer: Transformer, config: Any) -> dict[str, str]:
    """By name, all but the weights that decides what the engine computes.

    They are read from the engine's own parts where they can be, so that another release of transformers, or
    a setting that only training uses, changes none. A new one gets a new name, which older files then lack.
    """
    found = defaultdict[str, list[object]](list)
    found["norms"].append(transformer.final_norm.eps)
    found["soft caps"].append(transformer.unembedding.soft_cap)
    for block in transformer.blocks:
        attention, mlp = block.attention, block.mlp
        inner = attention.query_norm, attention.key_norm, attention.post_norm, mlp.post_norm
        found["norms"] += (norm.eps for norm in (attention.norm, mlp.norm, *inner) if norm is not NO_NORM)
        found["soft caps"].append(attention.soft_cap)
        found["layouts of blocks"].append((attention.n_heads, block.parallel))
        found["attention scales"].append(float(attention.scale))
        found["attention windows"].append(attention.window)
        probed = mlp.activation(attention.output.bias.new_tensor([-2.0, -0.5, 2.0]))
        found["activation functions"] += (round(value, 4) for value in probed.tolist())
        if isinstance(mlp, Experts):
            found["routers"].append((mlp.router.n_chosen, mlp.router.renormalises))
    for name in _SETTINGS & vars(config).keys():
        found[name].append(getattr(config, name))
    if rope := getattr(config, "rope_parameters", None):
        is_scaled = rope.get("rope_type", "default") != "default"
        found["rotary embeddings"] = [rope, config.max_position_embeddings if is_scaled else None]
    return {name: short_hash(values) for name, values in found.items()}


def short_hash(values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
