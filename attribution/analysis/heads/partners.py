"""From weights alone: the features that one feature meets most strongly in a head's QK circuit."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.weights import reading
from attribution.analysis.heads.results import Partner, Partners
from attribution.engine.bases.subspaces import orthonormal
from attribution.engine.qk import QKSide
from attribution.engine.sublayer_writes import FEATURE_KINDS
from attribution.features.cards import Labeller
from attribution.inputs.targets import Direction
from attribution.models.model import Model
from attribution.tracing.request import check_exists
from dictionaries.attached import Attached
from dictionaries.features.store import FeatureId, FeatureKind
from graphs.schema.components import Context
from graphs.schema.kinds import CLASSES, LEARNED, OWN_TOKENS, SUBLAYER_FEATURES, TOKEN_FEATURES, Kind
from graphs.schema.names import Head, NodeName, is_node_name, unplaced, with_token_id
from graphs.schema.ranking import check_top
from graphs.schema.tokens import quote

Table = tuple[list[NodeName], Float[Tensor, "feature d_model"]]


def partners(
    model: Model,
    dictionaries: Attached | None,
    labeller: Labeller,
    name: str,
    feature: str | Direction,
    side: QKSide,
    distance: int,
    top: int,
    among: Direction | None,
) -> Partners:
    check_top(top)
    head = model.extent().head(name)
    if side not in ("query", "key"):
        raise ValueError(f"the side is {side!r}: choose query or key")
    if isinstance(feature, Direction):
        (given, *_), directions = _projections(model, feature, head)
    elif dictionaries is None:
        raise ValueError("listing a feature's partners needs dictionaries: load some, or give a direction")
    else:
        given, directions = _feature(model, dictionaries, feature, head)
    if among is not None:
        tables = [_projections(model, among, head)]
    else:
        tables = (
            [_tokens(model)] if dictionaries is None else list(_candidates(dictionaries, head.layer, given))
        )
    if not (nodes := [node for names, _ in tables for node in names]):
        raise ValueError(f"head {head} reads no features of these dictionaries: choose another head")
    block = model.transformer.blocks[head.layer]
    if not 0 <= distance < (seen := model.n_visible(head.layer)):
        raise ValueError(f"head {head} sees distances 0-{seen - 1}, and not {distance}: choose one of them")

    other: QKSide = "key" if side == "query" else "query"
    given_side, other_side = (reading(block, which, distance)[head.number] for which in (side, other))
    terms = torch.cat([rows @ other_side @ (directions @ given_side).T for _, rows in tables])
    values = terms[:, 0] if len(directions) == 1 else terms.norm(dim=1)  # the most for a unit of the subspace
    context = Context((), model.spelling, labeller.describe, {}, ())

    def strongest(sign: int) -> list[Partner]:
        best = (sign * values).topk(min(top, int((sign * values > 0).sum()))).indices.tolist()
        return [Partner(*_named(model, context, nodes[i]), float(values[i])) for i in best]

    stated = distance if block.attention.is_rotary else None
    label = (
        f"your subspace of rank {len(directions)}"
        if directions[1:].numel()
        else context.component(given).label
    )
    return Partners(str(head), given.unit, label, side, stated, strongest(1), strongest(-1))


def _named(model: Model, context: Context, node: NodeName) -> tuple[str, str]:
    if node.kind == Kind.TOKEN:
        return f"token:{node.index}", f"the embedding of {quote(model.vocabulary.text_of(node.index))}"
    return node.unit, context.component(node).label


def _feature(model: Model, dictionaries: Attached, feature: str, head: Head) -> tuple[NodeName, Tensor]:
    given = _parse(model, feature)
    if given.kind not in LEARNED and dictionaries.tokens is None:
        raise ValueError(f"{feature} is a token feature: give dictionaries that were trained with those")
    check_exists(model, dictionaries, given)
    for names, rows in _candidates(dictionaries, head.layer, given):
        if given in names:
            return given, rows[names.index(given), None]
    raise ValueError(
        f"head {head} does not read {given.unit}: choose a head of layer {(given.depth + 1) // 2}"
    )


def _projections(model: Model, direction: Direction, head: Head) -> Table:
    units = orthonormal(model, direction)
    if (layer := int(direction.layer)) > head.layer:
        raise ValueError(
            f"head {head} does not read layer {layer}: choose a head of that layer or a later one"
        )
    return [NodeName(Kind.PROJECTION, layer, 0, number) for number in range(len(units))], units


def _tokens(model: Model) -> Table:
    """With no dictionaries, the embeddings are all the directions that have names. Each has unit length."""
    rows = model.embeddings(torch.arange(model.n_tokens, device=model.device))
    names = [NodeName(Kind.TOKEN, 0, 0, token) for token in range(model.n_tokens)]
    return names, torch.nn.functional.normalize(model.transformer.final_norm.centre(rows), dim=1)


def _parse(model: Model, feature: str) -> NodeName:
    name = with_token_id(feature.strip(), model.vocabulary.single).partition("@")[0]
    if is_node_name(f"{name}@0") and unplaced(name).kind in (*OWN_TOKENS, *CLASSES, *SUBLAYER_FEATURES):
        return unplaced(name)
    if is_node_name(f"{name}@0") and unplaced(name).kind in TOKEN_FEATURES:
        raise ValueError(f'{feature} has no partners: name a feature, a class, or a token as in L5:on" Aunt"')
    _, layer, index = FeatureId.parse(feature, [FeatureKind.RESIDUAL])
    return NodeName(Kind.FEATURE, layer, 0, index)


def _candidates(dictionaries: Attached, layer: int, given: NodeName) -> Iterator[Table]:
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
