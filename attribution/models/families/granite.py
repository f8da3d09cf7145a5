"""Granite: Llama with a constant factor on the embeddings, on what each sublayer writes and on the logits."""

from dataclasses import replace
from typing import Any

from attribution.models.families import llama
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.transformer import Transformer


def _scaled_mlp(block: Any, read: WeightReader, norm: Norm) -> Mlp:
    mlp = llama.gated_mlp(block, read, norm)
    return replace(mlp, down=mlp.down.scaled(block.residual_multiplier))


def adapt(model: Any, read: WeightReader, mlp: llama.ReadMlp = _scaled_mlp) -> Transformer:
    config = model.config
    plain = llama.adapt(
        model,
        read,
        lambda heads: {"output": read.linear(heads.o_proj).scaled(config.residual_multiplier)},
        mlp,
    )
    return replace(
        plain,
        embedding=read.embedding(model, model.model.embedding_multiplier),
        final_norm=replace(plain.final_norm, weight=plain.final_norm.weight / config.logits_scaling),
    )
