"""From weights alone: the features that one feature meets most strongly in a head's QK circuit."""

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.request import check_feature
from attribution.engine.sides import Side
from attribution.features import Labeller
from attribution.heads.results import Partner, Partners
from attribution.models.model import Model
from dictionaries.collection import Attached
from dictionaries.features.store import feature_name, parse_feature
from graphs.names import Head, Kind, NodeName
from graphs.ranking import check_top


def partners(
    model: Model,
    dictionaries: Attached,
    labeller: Labeller,
    name: str,
    feature: str,
    side: Side,
    distance: int,
    top: int,
) -> Partners:
    check_top(top)
    head, (born, index) = model.extent(1).head(name), parse_feature(feature)
    if side not in ("query", "key"):
        raise ValueError(f"the side is {side!r}: choose query or key")
    check_feature(dictionaries, NodeName(Kind.FEATURE, born, 1, index))
    read = {layer: own for layer, own in dictionaries.layers.items() if head.layer in own.reach}
    if born not in read:
        raise ValueError(
            f"head {head} does not read {feature_name(born, index)}: choose a head of layer {born}"
        )
    attention = model.transformer.blocks[head.layer].attention
    if not 0 <= distance < (seen := min(model.context, attention.window or model.context)):
        raise ValueError(f"head {head} sees distances 0-{seen - 1}, and not {distance}: choose one of them")

    numbers = {layer: torch.arange(own.width, device=model.device) for layer, own in read.items()}
    other: Side = "key" if side == "query" else "query"
    given = _projected(
        model, head, side, read[born].decoder(numbers[born][index, None], head.layer), distance
    )[0]
    others = (
        _projected(model, head, other, own.decoder(numbers[i], head.layer), distance)
        for i, own in read.items()
    )
    values = attention.scale * torch.cat([own @ given for own in others])
    features = [(layer, i) for layer, own in read.items() for i in range(own.width)]

    def strongest(sign: int) -> list[Partner]:
        best = (sign * values).topk(min(top, int((sign * values > 0).sum()))).indices.tolist()
        return [
            Partner(feature_name(*features[i]), labeller.label(*features[i]), float(values[i])) for i in best
        ]

    stated = distance if attention.rotation(1).cos.shape[-1] else None
    label = labeller.label(born, index)
    return Partners(str(head), feature_name(born, index), label, side, stated, strongest(1), strongest(-1))


def _projected(
    model: Model, head: Head, side: Side, vectors: Float[Tensor, "n d_model"], distance: int
) -> Float[Tensor, "n d_head"]:
    """With the norms' gains. Their denominators belong to a position, and scale all its features alike."""
    block = model.transformer.blocks[head.layer]
    projected = (
        block.attention_norm.linear(vectors) @ block.attention.head_projection(side, head.number).weight
    )
    if (norm := block.attention.head_norm(side)) is not None:
        projected = norm.linear(projected)
    position = torch.tensor([distance if side == "query" else 0])
    return block.attention.rotation(distance + 1)(projected[:, None, None], position)[:, 0, 0]
