"""All of one layer's components, and all of one block's edges, with nothing pruned."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Basis, Reader
from attribution.engine.bases.openings import every_part
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import Components, node_names, places_of
from attribution.engine.edges import PointReadings
from attribution.engine.gradients import ByDepth
from attribution.engine.objective import logit_objective
from attribution.engine.through_attention import sources_of, weights_through_attention
from attribution.inputs.targets import Reading
from attribution.tracing.assembly import targets_in
from attribution.tracing.objectives import find_component
from attribution.tracing.request import chosen_reading
from attribution.tracing.state import PromptState
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName

_COPIES = 4  # of the vectors, while their tables are joined
_SPREAD_COPIES = 8  # of a target's gradient at every position


def components(state: PromptState, layer: int, neurons: bool) -> dict[str, Float[Tensor, "d_model"]]:
    found = _opened(state, 2 * layer, neurons).stream(2 * layer, state.forward.span)
    n_bytes = len(found) * found.directions[0].nbytes
    state.make_room(n_bytes, f"the {len(found):,} vectors of layer {layer}", "shorten the prompt")
    return dict(zip(map(str, _names(found)), found.vectors(), strict=True))


def edges(
    state: PromptState, layer: int, reading: Reading, gradients: ByDepth | None, neurons: bool
) -> tuple[list[NodeName], list[NodeName], Float[Tensor, "source target"]]:
    """The names of the sources and of the targets, and the weights between them."""
    reader = Reader(chosen_reading(reading, state.dictionaries), gradients or {})
    depth = 2 * layer + 2
    if reading == "effect" and depth not in reader.gradients:
        raise ValueError(
            f"the effect reading needs a target that reads block {layer}'s output: use Tracer.run(graph) "
            "with a graph of one, or choose the reading decoder"
        )
    basis = _opened(state, depth, neurons)
    born = [basis.components(birth) for birth in basis.depths if birth < depth]
    sources = Components.joined(depth - 1, born) if basis.has_sums else born[-1]
    groups = targets_in([basis.components(birth) for birth in basis.depths if depth - 2 < birth <= depth])
    target_ids = torch.cat([group.ids for group in groups])
    what = f"a matrix of {len(sources):,} x {len(target_ids):,} edges"
    remedy = "trace with max_nodes" + (", or give neurons=False" if basis.has_sums and neurons else "")
    state.make_room(2 * len(sources) * len(target_ids) * state.model.dtype.itemsize, what, remedy)

    weights = sources.directions.new_zeros(len(sources), len(target_ids))
    for piece in basis.edges(groups, reader):
        columns = places_of(piece.targets, target_ids)
        if piece.sources is sources:  # a block's targets come in order, and a slice is much the faster
            weights[:, int(columns[0]) : int(columns[-1]) + 1] = piece.weights()
        else:
            weights[places_of(piece.sources.ids, sources.ids)[:, None], columns] = piece.weights()
    return _names(sources), [name for group in groups for name in _names(group)], weights


def through_attention(
    state: PromptState, names: Sequence[str], position: int
) -> tuple[list[NodeName], list[NodeName], Float[Tensor, "source target"]]:
    """As `edges`, for circuit-tracer's edges into some MLP features, or into logits at that position."""
    basis = state.basis.closed
    if not isinstance(basis, TranscoderBasis):
        raise ValueError("edges through attention join transcoders' features: trace with transcoders")
    readings = []
    nodes = list(dict.fromkeys(map(state.extent.node, names)))
    for node in nodes:
        if node.kind == Kind.LOGIT:
            output = NodeName(
                Kind.LOGIT, state.model.n_layers + 1, position, state.model.vocabulary.checked(node.index)
            )
            readings.append(logit_objective(state.forward, (output,), None, ()).readings)
        elif node.kind == Kind.MLP_FEATURE:
            readings += basis.readings(
                [find_component(state, node, "it has no inputs")], Reader("encoder", {})
            )
        else:
            raise ValueError(
                f"{node} has no edges through attention: choose an MLP's feature, like L4:t732@6, or a logit"
            )
    if not readings:
        raise ValueError("there is no target: give a feature like L4:t732@6, or a logit like logit:25737")
    sources = [name for table in sources_of(basis) for name in _names(table)]
    n_bytes = 2 * len(sources) * len(nodes) * state.model.dtype.itemsize
    state.make_room(n_bytes, f"a matrix of {len(sources):,} x {len(nodes):,} edges", "give fewer targets")
    step = max(1, basis.chunk_bytes // (_SPREAD_COPIES * state.forward.residuals[0].nbytes))
    pieces = (PointReadings.joined(readings[start : start + step]) for start in range(0, len(readings), step))
    return (
        sources,
        nodes,
        torch.cat([weights_through_attention(basis, piece) for piece in pieces], 1),
    )


def _opened(state: PromptState, depth: int, neurons: bool) -> Basis:
    """The state's basis, in which any keys that are born by `depth` are opened, and perhaps any neurons."""
    if not isinstance(state.basis, WriteBasis):
        return state.basis
    model = state.model
    n_neurons = depth // 2 * model.n_neurons * (len(state.token_ids) - 1) if neurons else 0
    count = state.basis.count_keys(depth) + n_neurons
    remedy = "shorten the prompt" + (", or give neurons=False" if neurons else "")
    state.make_room(_COPIES * count * model.d_model * model.dtype.itemsize, f"{count:,} components", remedy)
    return state.basis.opening(every_part(state.forward, depth, neurons))


def _names(table: Components) -> list[NodeName]:
    return node_names(table.names)
