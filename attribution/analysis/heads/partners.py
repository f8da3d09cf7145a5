"""From weights alone: the features that one feature meets most strongly in a head's QK circuit."""

import torch

from attribution.analysis.circuits.weights import reading
from attribution.analysis.heads.results import Partner, Partners
from attribution.engine.qk import QKSide
from attribution.features import Labeller
from attribution.models.model import Model
from attribution.tracing.request import check_exists
from dictionaries.attached import Attached
from dictionaries.features.store import feature_name, parse_feature
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.ranking import check_top


def partners(
    model: Model,
    dictionaries: Attached,
    labeller: Labeller,
    name: str,
    feature: str,
    side: QKSide,
    distance: int,
    top: int,
) -> Partners:
    check_top(top)
    head = model.extent(1).head(name)
    born, index = parse_feature(feature)
    if side not in ("query", "key"):
        raise ValueError(f"the side is {side!r}: choose query or key")
    check_exists(model, dictionaries, NodeName(Kind.FEATURE, born, 1, index))
    read = {
        layer: dictionary
        for layer, dictionary in dictionaries.layers.items()
        if head.layer in dictionary.reach
    }
    if born not in read:
        raise ValueError(
            f"head {head} does not read {feature_name(born, index)}: choose a head of layer {born}"
        )
    block = model.transformer.blocks[head.layer]
    if not 0 <= distance < (seen := model.n_visible(head.layer)):
        raise ValueError(f"head {head} sees distances 0-{seen - 1}, and not {distance}: choose one of them")

    numbers = {
        layer: torch.arange(dictionary.width, device=model.device) for layer, dictionary in read.items()
    }
    other: QKSide = "key" if side == "query" else "query"
    own_side, other_side = (reading(block, which, distance)[head.number] for which in (side, other))
    given = read[born].decoder(numbers[born][index], head.layer) @ own_side
    values = torch.cat(
        [dictionary.decoder(numbers[i], head.layer) @ other_side @ given for i, dictionary in read.items()]
    )
    features = [(layer, i) for layer, dictionary in read.items() for i in range(dictionary.width)]

    def strongest(sign: int) -> list[Partner]:
        best = (sign * values).topk(min(top, int((sign * values > 0).sum()))).indices.tolist()
        return [
            Partner(feature_name(*features[i]), labeller.label(*features[i]), float(values[i])) for i in best
        ]

    stated = distance if block.attention.is_rotary else None
    label = labeller.label(born, index)
    return Partners(str(head), feature_name(born, index), label, side, stated, strongest(1), strongest(-1))
