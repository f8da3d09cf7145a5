"""Routers with no jump between a prompt and its baseline, so that integrated gradients can close.

On the way from one to the other a router changes its choice, and no gradient sees that. Here both ends'
experts are run, and the share of each set follows how far the logits have gone. At each end it is the model.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.runner import Prefix, Stream, run
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.experts import Experts, routing_of
from attribution.models.sublayers.routing import Router
from attribution.models.transformer import Transformer

Ends = list[Float[Tensor, "2 ... position expert"]]  # by layer: the routers' logits at the two ends


@dataclass(frozen=True)
class _Blended(Router):
    ends: Float[Tensor, "2 ... position expert"]

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.ends
        change = first - second
        change = change - change.mean(-1, keepdim=True)
        length = change.square().sum(-1, keepdim=True)
        share = ((logits - second) * change).sum(-1, keepdim=True) / length.where(length > 0, torch.inf)
        ours, theirs = self.ends.topk(self.n_chosen).indices
        weights = share * self.weights(logits, ours), (1 - share) * self.weights(logits, theirs)
        return torch.cat([ours, theirs], dim=-1), torch.cat(weights, dim=-1)


def ends_of(
    transformer: Transformer, embeddings: tuple[Stream, Stream], prefix: Prefix | None = None
) -> Ends:
    """None in a model with no experts."""
    if not transformer.blocks.shape.n_experts:
        return []
    both = torch.stack(embeddings)
    return run(transformer, both, record=lambda _, done: routing_of(done.mlp).logits, prefix=prefix).records


def blended(transformer: Transformer, ends: Ends) -> Transformer:
    def convert(layer: int, block: Block) -> Block:
        assert isinstance(block.mlp, Experts)
        router = _Blended(**vars(block.mlp.router), ends=ends[layer])
        return replace(block, mlp=replace(block.mlp, router=router))

    return replace(transformer, blocks=transformer.blocks.converted(convert)) if ends else transformer
