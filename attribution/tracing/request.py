"""What a user asks a trace for, checked against the model before any of it is traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

import numpy as np

from attribution.engine.bases.subspaces import vectors_of
from attribution.engine.objective import Measurement
from attribution.inputs import limits
from attribution.inputs.arguments import as_dict, one_row
from attribution.inputs.targets import (
    Against,
    AttentionScore,
    Direction,
    Estimate,
    Reading,
    Target,
    has_own_position,
)
from attribution.models.model import Model, Prompt
from attribution.tracing.answers import held, with_spaces_checked
from attribution.tracing.metrics import (
    Branch,
    branches,
    check_apart,
    is_long_answer,
    make_metric,
    token_ids,
    weights_of,
    with_fed,
)
from attribution.tracing.twins import steps_of, twin_ids
from dictionaries.attached import Attached
from dictionaries.dictionary import Dictionary
from dictionaries.sites import Sublayer
from graphs.analysis.pruning import node_budget
from graphs.schema.kinds import (
    CLASSES,
    DICTIONARY_PARTS,
    FEATURES,
    KINDS,
    OWN_TOKENS,
    TOKEN_DIRECTIONS,
    TOKEN_FEATURES,
    WRITES,
    Kind,
)
from graphs.schema.metrics import Measure
from graphs.schema.names import Extent, NodeName, whole_number
from graphs.schema.tables import Floats, GraphData

LIKELIEST = -1  # in place of a token id, until the model has run


@dataclass(frozen=True, eq=False)
class TraceRequest:
    token_ids: list[int]
    outputs: tuple[NodeName, ...]  # logits too have their layer and position here
    against: int | None
    direction: Floats
    position: int  # of the predictions
    reading: Reading
    max_nodes: int | None
    weights: tuple[float, ...] = ()  # of the logits, if the user gave any
    metric: Measurement | None = None  # if the one output is a metric
    counterfactual: tuple[int, ...] = ()
    steps: int | None = 0  # over which the gradients against it are integrated; `None` until their sum closes
    notes: tuple[str, ...] = ()  # on how the answers were read

    @property
    def wants_likeliest(self) -> bool:
        return self.outputs[0].kind == Kind.LOGIT and self.outputs[0].index == LIKELIEST

    @property
    def settings(self) -> dict[str, object]:
        """All its fields, as plain values."""
        return vars(self) | {
            "direction": self.direction.tolist(),
            "metric": self.metric and self.metric.metric,
        }

    @property
    def alone(self) -> "TraceRequest":
        """The same request with no twin."""
        return replace(self, counterfactual=(), steps=0)


def chosen_reading(reading: Reading | None, dictionaries: Attached | None) -> Reading:
    """Checks a reading. By default a residual's features read by the decoder, and all else by the effect."""
    if reading is None:
        return "effect" if dictionaries is None or dictionaries.sublayers else "decoder"
    if reading not in get_args(Reading):
        raise ValueError(f"reading is {reading!r}: choose decoder or encoder, or effect")
    if reading == "encoder" and dictionaries is None:
        raise ValueError("heads and neurons have no encoder to read by: choose the reading effect or decoder")
    return reading


def make_request(
    model: Model,
    dictionaries: Attached | None,
    prompt: list[int],
    *,
    target: Target,
    against: Against,
    position: int | None,
    max_nodes: int | None,
    reading: Reading | None,
    metric: Measure | None,
    counterfactual: Prompt | None,
    estimate: Estimate | None,
    steps: int | None,
) -> TraceRequest:
    max_nodes = None if max_nodes is None else whole_number(max_nodes, "max_nodes")
    reading = chosen_reading(reading or (None if counterfactual is None else "effect"), dictionaries)
    extent = model.extent(prompt)
    at = extent.position(-1 if position is None else position)
    request = TraceRequest(prompt, (), None, np.empty(0), at, reading, max_nodes)
    target = as_dict(target)
    given = one_row(list(target) if isinstance(target, Mapping) else target, "targets", limits.TARGETS)
    if not any(has_own_position(one) or isinstance(one, Direction) for one in given):
        tokens = target if isinstance(target, Mapping) else given[0] if len(given) == 1 else given
        request = _of_logits(model, request, tokens, against, metric)
    elif isinstance(target, Mapping):
        raise ValueError("only tokens can have weights: give a node, a direction or a score alone")
    elif len(given) > 1:
        raise ValueError("only tokens can be traced together: give a node, a direction or a score alone")
    elif against is not None:
        raise ValueError("against subtracts one logit from another, and the target is no logit: leave it out")
    elif metric is not None:
        raise ValueError("a metric is of tokens, and the target is none: leave it out")
    elif isinstance(only := given[0], Direction):
        direction = _vector(model, only)
        outputs = (NodeName(Kind.DIRECTION, int(only.layer) + 1, at),)
        request = replace(request, outputs=outputs, direction=direction)
    elif position is not None:
        raise ValueError("a node or a score has its own position: leave out position")
    elif isinstance(only, AttentionScore):
        request = replace(request, outputs=_sides(extent, only))
    elif counterfactual is not None:
        raise ValueError(
            "a node reads its input otherwise in each prompt, so it cannot be traced against a "
            "counterfactual: choose tokens, a direction or a score"
        )
    else:
        node = extent.node(str(only))
        request = replace(request, outputs=(_component(model, dictionaries, node, extent.first_position),))
    node_budget(max_nodes, len(request.outputs))
    if counterfactual is not None:
        return _against_twin(request, twin_ids(model, prompt, counterfactual), steps_of(estimate, steps))
    if estimate is not None or steps is not None:
        raise ValueError("estimate and steps are for effects against a counterfactual: give one, or neither")
    return request


def _of_logits(
    model: Model, request: TraceRequest, target: Target, against: Against, measure: Measure | None
) -> TraceRequest:
    """Each token is an output of its own, unless they make up a metric."""
    context = request.token_ids[: request.position + 1]
    asked, notes = with_spaces_checked(model, context, {"target": target, "against": held(against)})
    target, against = asked["target"], asked["against"]
    request = replace(request, notes=tuple(notes))
    if is_long_answer(model, target) or is_long_answer(model, against):
        return _of_answer(model, request, branches(model, target, against, measure))
    rivals = [] if against is None else token_ids(model, against, "tokens to measure against")
    if callable(target) or measure is not None or len(rivals) > 1:
        metric = make_metric(model, target, rivals or None, measure)
        output = NodeName(Kind.METRIC, model.n_layers + 1, request.position)
        return replace(request, outputs=(output,), metric=metric)
    listed = list(target) if isinstance(target, Mapping) else target
    tokens = [LIKELIEST] if target is None else token_ids(model, listed, "targets")
    check_apart(model, tokens, rivals)
    return replace(
        request,
        outputs=tuple(NodeName(Kind.LOGIT, model.n_layers + 1, request.position, token) for token in tokens),
        against=next(iter(rivals), None),
        weights=tuple(weights_of(target, len(tokens))) if isinstance(target, Mapping) else (),
    )


def _of_answer(model: Model, request: TraceRequest, found: Sequence[Branch]) -> TraceRequest:
    """The prompt goes on with the answer's tokens but the last, and each token is an output."""
    first, *other = found
    notes = [
        f"a graph follows one answer, so it explains {first.metric.metric.description}, where the two part. "
        "`task` and `patch` measure both to their ends"
    ] * len(other)
    return replace(
        request,
        token_ids=with_fed(model, request.token_ids[: request.position + 1], first),
        outputs=tuple(
            NodeName(Kind.METRIC, model.n_layers + 1, request.position + at) for at in first.metric.parts
        ),
        metric=first.metric,
        notes=(*request.notes, *notes),
    )


def _against_twin(request: TraceRequest, twin: list[int], steps: int | None) -> TraceRequest:
    if request.metric is not None and request.metric.metric.offsets:  # both are fed the same answer
        twin = twin[: request.position + 1] + request.token_ids[request.position + 1 :]
    read = request.outputs[0].position
    if twin[: read + 1] == request.token_ids[: read + 1]:
        raise ValueError(
            f"the target is read at position {read}, and the counterfactual differs only after that: change "
            "an earlier token"
        )
    return replace(request, counterfactual=tuple(twin), steps=steps)


def request_of(data: GraphData) -> TraceRequest:
    """The request that gives a graph's outputs again."""
    provenance = data.provenance
    outputs = tuple(map(data.nodes.placed, range(data.n_outputs)))
    against = next(iter(data.against.token.tolist()), None)
    reading = cast(Reading, provenance.reading if provenance.reading in get_args(Reading) else "decoder")
    return TraceRequest(
        data.token_ids,
        outputs,
        against,
        data.direction,
        provenance.position,
        reading,
        provenance.max_nodes,
        weights=tuple(provenance.target_weights),
        metric=Measurement(provenance.metric, data.function) if provenance.metric else None,
        counterfactual=tuple(provenance.counterfactual),
        steps=None if provenance.steps_were_added else provenance.steps,
    )


def _vector(model: Model, direction: Direction) -> Floats:
    if len(vectors := vectors_of(model, direction)) > 1:
        raise ValueError(f"the direction has {len(vectors)} rows, and a graph explains one number: give one")
    return vectors[0].numpy()


def _sides(extent: Extent, score: AttentionScore) -> tuple[NodeName, ...]:
    head, query, key = extent.triple(score.head, score.query, score.key)
    if isinstance(score.versus, str):
        raise ValueError(f"a score cannot be traced against {score.versus!r}: give one rival key's position")
    rivals = [] if score.versus is None else [extent.triple(score.head, query, score.versus).key]
    if key in rivals:
        raise ValueError(f"key {key} cannot be its own rival: choose another position")
    places = [(Kind.QUERY, query), *((Kind.KEY, position) for position in (key, *rivals))]
    return tuple(NodeName(kind, head.layer + 1, position, head.number) for kind, position in places)


def _component(model: Model, dictionaries: Attached | None, node: NodeName, first: int) -> NodeName:
    if dictionaries is None and node.kind not in (Kind.HEAD_KEY, Kind.NEURON, Kind.MLP, Kind.EXPERT):
        raise ValueError(
            f"{node} cannot be a target with no dictionaries: choose a head's write from one key such as "
            "L4:h11k5@6, a neuron such as L2:n1331@6, or an MLP such as L2:mlp@6"
        )
    if dictionaries is not None and dictionaries.sublayers:
        return _of_a_sublayer(model, dictionaries, node)
    if dictionaries is not None and (
        node.kind not in (*FEATURES, Kind.ERROR)
        or not node.layer
        or node.position < (first if node.kind == Kind.ERROR else 1)
    ):
        instead = "trace it with no dictionaries, or " if node.kind in WRITES else ""
        raise ValueError(
            f"{node} cannot be a target by name: {instead}choose a feature or an error, after layer 0 and "
            "position 0"
        )
    check_exists(model, dictionaries, node)
    if node.kind in TOKEN_DIRECTIONS:
        raise ValueError(f"{node} is a sum, and cannot be a target: choose its token's own part or a class")
    return node


def _of_a_sublayer(model: Model, dictionaries: Attached, node: NodeName) -> NodeName:
    check_exists(model, dictionaries, node)
    if node.kind not in (*DICTIONARY_PARTS, Kind.HEAD_KEY, Kind.NEURON, Kind.MLP, Kind.EXPERT):
        raise ValueError(
            f"{node} cannot be a target: choose a feature such as L4:t732@6 or L4:a732@6, a sublayer's "
            "error, or where there is no dictionary, a head's write from one key or a neuron"
        )
    check_is_node(dictionaries, node)
    return node


def check_is_node(dictionaries: Attached | None, node: NodeName) -> None:
    """Refuses a head or a neuron, if dictionaries describe what it writes."""
    if dictionaries is None or node.kind not in WRITES:
        return
    if not dictionaries.sublayers or dictionary_of(dictionaries, node):
        raise ValueError(f"{node} is no node of a graph of features: trace the prompt with no dictionaries")


def dictionary_of(dictionaries: Attached | None, node: NodeName) -> Dictionary | None:
    """That of the sublayer which writes the node, if it has one."""
    sublayers = () if dictionaries is None else dictionaries.sublayers
    return next((dictionary for dictionary in sublayers if dictionary.sublayer.depth == node.depth), None)


def last_write(dictionaries: Attached | None, node: NodeName) -> int:
    """The last depth at which a component adds to the stream."""
    dictionary = dictionary_of(dictionaries, node) if node.kind == Kind.MLP_FEATURE else None
    return node.depth if dictionary is None else 2 * dictionary.reach.stop


def _check_sublayer_part(model: Model, dictionaries: Attached | None, node: NodeName) -> None:
    if (dictionary := dictionary_of(dictionaries, node)) is None:
        sublayer = Sublayer(node.layer, KINDS[node.kind].sublayer or "mlp")
        raise ValueError(f"{node} does not exist: {sublayer} has no dictionary of its own here")
    if node.index >= (width := dictionary.width):
        raise ValueError(f"{node} does not exist: {dictionary.sublayer} has features 0-{width - 1}")
    has = {
        Kind.SKIP: dictionary.skip_matrix(model.transformer.final_norm.weight) is not None,
        Kind.ATTN_REST: dictionary.mix is not None,
    }
    if not has.get(node.kind, True):
        raise ValueError(
            f"{node} does not exist: the {dictionary.description} of {dictionary.sublayer} has no such part"
        )


def check_exists(model: Model, dictionaries: Attached | None, node: NodeName) -> None:
    """Refuses a feature that the dictionaries do not have, and a neuron that the model does not."""
    if node.kind in (Kind.FEATURE, Kind.ERROR) and dictionaries is None:
        raise ValueError(
            f"{node} does not exist: with no dictionaries there are no features and no errors. Choose a head "
            "such as L4:h11@6, a neuron such as L2:n1331@6, or an MLP such as L2:mlp@6"
        )
    if node.kind in (Kind.FEATURE, Kind.ERROR) and dictionaries is not None and dictionaries.sublayers:
        raise ValueError(
            f"{node} does not exist: these dictionaries are of sublayers. Choose a feature such as L4:t732@6 "
            "or L4:a732@6, or an error such as L4:mlp_error@6"
        )
    if node.kind in DICTIONARY_PARTS:
        _check_sublayer_part(model, dictionaries, node)
    if node.kind in TOKEN_FEATURES:
        _check_token_feature(model, dictionaries, node)
    if node.kind == Kind.FEATURE and dictionaries is not None:
        if node.layer not in dictionaries.layers:
            raise ValueError(f"{node} does not exist: layer {node.layer} has no feature components")
        if node.index >= (width := dictionaries.layers[node.layer].width):
            raise ValueError(f"{node} does not exist: its layer has features 0-{width - 1}")
    if node.kind in (Kind.EXPERT, Kind.EXPERT_REST) and node.index >= model.n_experts:
        has = f"experts 0-{model.n_experts - 1} in each layer" if model.n_experts else "no experts"
        raise ValueError(f"{node} does not exist: {model.name or 'the model'} has {has}")
    if node.whole.kind == Kind.MLP and max(node.index, 0) >= model.n_neurons:
        has = f"neurons 0-{model.n_neurons - 1} in each MLP" if model.n_neurons else "no MLPs"
        raise ValueError(f"{node} does not exist: {model.name or 'the model'} has {has}")


def _check_token_feature(model: Model, dictionaries: Attached | None, node: NodeName) -> None:
    if dictionaries is None or (tokens := dictionaries.tokens) is None:
        raise ValueError(f"{node} is a token feature, and there are none here: trace with --token-features")
    if not node.layer:
        raise ValueError(f"{node} does not exist: token features start in layer 1, after L0:token")
    if node.kind in (*OWN_TOKENS, Kind.SAYS):
        model.vocabulary.checked(node.index)
    if node.kind in CLASSES and node.index >= tokens.n_classes:
        has = f"are classes 0-{tokens.n_classes - 1}" if tokens.n_classes else "are none without training"
        raise ValueError(f"{node} does not exist: it names a class of tokens, and there {has}")
