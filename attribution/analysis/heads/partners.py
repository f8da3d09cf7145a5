"""From weights alone: the features that one feature meets most strongly in a head's QK circuit."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.weights import reading
from attribution.analysis.heads.results import Partner, Partners
from attribution.engine.qk import QKSide
from attribution.engine.sublayer_writes import FEATURE_KINDS
from attribution.features.cards import Labeller
from attribution.models.model import Model
from attribution.tracing.request import check_exists
from dictionaries.attached import Attached
from dictionaries.features.store import FeatureId, FeatureKind
from graphs.schema.components import Context
from graphs.schema.kinds import CLASSES, LEARNED, OWN_TOKENS, SUBLAYER_FEATURES, TOKEN_FEATURES, Kind
from graphs.schema.names import NodeName, is_node_name, unplaced, with_token_id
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
    head = model.extent().head(name)
    given = _parse(model, feature)
    if side not in ("query", "key"):
        raise ValueError(f"the side is {side!r}: choose query or key")
    if given.kind not in LEARNED and dictionaries.tokens is None:
        raise ValueError(f"{feature} is a token feature: give dictionaries that were trained with those")
    check_exists(model, dictionaries, given)
    tables = list(_candidates(dictionaries, head.layer, given))
    nodes = [node for names, _ in tables for node in names]
    if given not in nodes:
        raise ValueError(
            f"head {head} does not read {given.unit}: choose a head of layer {(given.depth + 1) // 2}"
        )
    block = model.transformer.blocks[head.layer]
    if not 0 <= distance < (seen := model.n_visible(head.layer)):
        raise ValueError(f"head {head} sees distances 0-{seen - 1}, and not {distance}: choose one of them")

    other: QKSide = "key" if side == "query" else "query"
    given_side, other_side = (reading(block, which, distance)[head.number] for which in (side, other))
    direction = next(rows[names.index(given)] for names, rows in tables if given in names)
    values = torch.cat([rows @ other_side @ (direction @ given_side) for _, rows in tables])

    context = Context((), model.spelling, labeller.describe, {}, ())

    def strongest(sign: int) -> list[Partner]:
        best = (sign * values).topk(min(top, int((sign * values > 0).sum()))).indices.tolist()
        return [Partner(nodes[i].unit, context.component(nodes[i]).label, float(values[i])) for i in best]

    stated = distance if block.attention.is_rotary else None
    return Partners(
        str(head), given.unit, context.component(given).label, side, stated, strongest(1), strongest(-1)
    )


def _parse(model: Model, feature: str) -> NodeName:
    name = with_token_id(feature.strip(), model.vocabulary.single).partition("@")[0]
    if is_node_name(f"{name}@0") and unplaced(name).kind in (*OWN_TOKENS, *CLASSES, *SUBLAYER_FEATURES):
        return unplaced(name)
    if is_node_name(f"{name}@0") and unplaced(name).kind in TOKEN_FEATURES:
        raise ValueError(f'{feature} has no partners: name a feature, a class, or a token as in L5:on" Aunt"')
    _, layer, index = FeatureId.parse(feature, [FeatureKind.RESIDUAL])
    return NodeName(Kind.FEATURE, layer, 0, index)


def _candidates(
    dictionaries: Attached, layer: int, given: NodeName
) -> Iterator[tuple[list[NodeName], Float[Tensor, "feature d_model"]]]:
    """The features that a layer's heads read, with their directions.

    Of the tokens' own features only the given token's are among them, because each has to be measured.
    """
    for born, dictionary in dictionaries.layers.items():
        if layer in dictionary.reach:
            numbers = torch.arange(dictionary.width, device=dictionaries.model.device)
            names = [NodeName(Kind.FEATURE, born, 0, i) for i in range(dictionary.width)]
            yield names, dictionary.decoder(numbers, layer)
    for dictionary in (
        dictionary for dictionary in dictionaries.sublayers if dictionary.sublayer.block < layer
    ):
        block, kind = dictionary.sublayer
        numbers = torch.arange(dictionary.width, device=dictionaries.model.device)
        rows = dictionary.written_below(layer, numbers)
        names = [NodeName(FEATURE_KINDS[kind], block, 0, i) for i in range(len(rows))]
        yield names, dictionaries.model.written(dictionary.output, rows)
    if (tokens := dictionaries.tokens) is None or not layer:
        return
    for side, (token_kind, class_kind) in enumerate(zip(OWN_TOKENS, CLASSES, strict=True)):
        if given.kind in OWN_TOKENS:
            direction = tokens.own_direction(side, given.index, layer)
            yield [NodeName(token_kind, layer, 0, given.index)], direction[None]
        if (classes := tokens.calibration.classes) is not None:
            names = [NodeName(class_kind, layer, 0, i) for i in range(tokens.n_classes)]
            yield names, classes.decoder[side, layer - 1]
