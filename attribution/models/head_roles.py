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
_SUPPRESSES = 0.8  # of the tokens; a head with no say in their logits lowers half
_SEQUENCES = 4
_PERIOD = 32


@torch.no_grad()
def behaviour_scores(
    transformer: Transformer, vocabulary: Vocabulary, context: int, seed: int
) -> Float[Tensor, "layer head role+1"]:
    """The repeat's mean attention to the token after the earlier copy, the last token, and the copy.

    Then the share of the first of those whose logit the head's own output lowers.
    """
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
    scores = torch.zeros(len(transformer.blocks), transformer.blocks.shape.n_heads, len(ROLES) + 1)
    unembedding = transformer.unembedding
    logits = transformer.final_norm.transposed(unembedding.rows(tokens[:, keys[0]]) - unembedding.mean_row)

    def record(layer: int, done: BlockPass) -> None:
        attention = transformer.blocks[layer].attention
        scores[layer, :, :-1] = attention.pattern(done.attention.heads)[:, :, queries, keys].mean((0, 3))
        read = attention.post_norm.transposed(logits)
        direct = torch.einsum("bqhd,hdm,bqm->bqh", done.attention.z[:, queries], attention.w_o, read)
        scores[layer, :, -1] = (direct < 0).float().mean((0, 1))

    run(transformer, tokens, record=record)
    return scores


def roles(scores: Float[Tensor, "layer head role+1"]) -> dict[str, list[str]]:
    """A head that looks where an induction head does, and lowers that token, suppresses copies."""
    found: dict[str, list[str]] = {}
    for layer, number, role in (scores[..., :-1] >= _CLEAR).nonzero().tolist():
        suppresses = ROLES[role] == "induction" and scores[layer, number, -1] >= _SUPPRESSES
        found.setdefault(str(Head(layer, number)), []).append(
            "copy suppression" if suppresses else ROLES[role]
        )
    return found
