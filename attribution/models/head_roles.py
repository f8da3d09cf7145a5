"""What heads do on random tokens that are repeated once, and the roles that follow from it."""

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.runner import run
from attribution.models.sublayers.block import BlockPass
from attribution.models.transformer import Transformer
from attribution.models.vocabulary import Vocabulary
from graphs.schema.names import Head

ROLES = ("induction", "previous token", "duplicate token")
_CLEAR = 0.5  # of a head's attention
_SEQUENCES = 4
_PERIOD = 32


@torch.no_grad()
def behaviour_scores(
    transformer: Transformer, vocabulary: Vocabulary, context: int, seed: int
) -> Float[Tensor, "layer head role"]:
    """The repeat's mean attention to the token after the earlier copy, the last token, and the copy."""
    generator = torch.Generator().manual_seed(seed)
    device = transformer.final_norm.weight.device
    ordinary = torch.tensor(vocabulary.ordinary())
    period = min(_PERIOD, (context - 1) // 2, len(ordinary))
    halves = torch.stack(
        [ordinary[torch.randperm(len(ordinary), generator=generator)[:period]] for _ in range(_SEQUENCES)]
    )
    tokens = torch.nn.functional.pad(halves.repeat(1, 2), (1, 0), value=vocabulary.bos).to(device)
    positions = torch.arange(2 * period + 1, device=device)
    queries = positions[period + 1 :]
    keys = torch.stack([queries - period + 1, queries - 1, queries - period])
    scores = torch.zeros(len(transformer.blocks), transformer.blocks.shape.n_heads, len(ROLES))

    def record(layer: int, done: BlockPass) -> None:
        pattern = transformer.blocks[layer].attention.pattern(done.attention.heads)
        scores[layer] = pattern[:, :, queries, keys].mean((0, 3))

    run(transformer, tokens, record=record)
    return scores


def roles(scores: Float[Tensor, "layer head role"]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for layer, number, role in (scores >= _CLEAR).nonzero().tolist():
        found.setdefault(str(Head(layer, number)), []).append(ROLES[role])
    return found
