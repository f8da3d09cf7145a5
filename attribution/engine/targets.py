"""What a graph explains: next-token logits, each less the vocabulary's mean or a rival's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from graphs.tokens import quote

_MOST_LOGITS = 10
_COVERED_PROBABILITY = 0.95

Token = str | int


@dataclass(frozen=True)
class Logits:
    """Target `j` is `unembedding[j] . final_norm(x_L[-1]) + bias[j]`."""

    token: Int[Tensor, "target"]
    against: Int[Tensor, "0_or_1"]
    weight: Float[Tensor, "target"]  # in the sum whose gradient gives effects
    unembedding: Float[Tensor, "target d_model"]
    bias: Float[Tensor, "target"]


def choose_logits(run: Activations, target: Token | Sequence[Token] | None, against: Token | None) -> Logits:
    """The given tokens, or the likeliest ones: up to 10, until they cover 95% of the probability."""
    model, probabilities = run.model, run.probabilities
    rival = None if against is None else model.vocabulary.single(against)
    if target is None:
        top = probabilities.topk(min(_MOST_LOGITS, len(probabilities)))
        before = top.values.cumsum(0) - top.values
        likeliest = top.indices[before < _COVERED_PROBABILITY].tolist()
        # A difference is between two tokens: the rival, and the likeliest of the others.
        tokens = likeliest if rival is None else [t for t in top.indices.tolist() if t != rival][:1]
    else:
        given = target if isinstance(target, Sequence) and not isinstance(target, str) else [target]
        tokens = list(dict.fromkeys(model.vocabulary.single(token) for token in given))
    if not tokens:
        raise ValueError("the list of targets is empty: give a token, or None for the likeliest")
    if rival is not None and rival in tokens:
        raise ValueError(
            f"{quote(model.vocabulary.text_of(rival))} is both a target and what it is measured against, "
            "so their difference is zero: choose two different tokens"
        )
    token = torch.tensor(tokens, device=model.device)
    weight, bias = model.transformer.unembedding.weight, model.transformer.unembedding.bias
    baseline = (model.mean_unembedding, bias.mean()) if rival is None else (weight[:, rival], bias[rival])
    return Logits(
        token=token,
        against=token.new_tensor([] if rival is None else [rival]),
        weight=probabilities[token] if len(tokens) > 1 else probabilities.new_ones(1),
        unembedding=weight[:, token].T - baseline[0],
        bias=bias[token] - baseline[1],
    )


def logit_values(run: Activations, logits: Logits) -> Float[Tensor, "target"]:
    return logits.unembedding @ run.model.transformer.final_norm(run.stream[-1][-1]) + logits.bias


def frozen_readings(run: Activations, logits: Logits) -> Float[Tensor, "target d_model"]:
    """How each logit reads x_L at the last position, through the frozen final norm."""
    norm = run.model.transformer.final_norm
    return norm.transposed(logits.unembedding) / norm.denominator(run.stream[-1][-1].detach())
