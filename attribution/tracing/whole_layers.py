"""All of one layer's components, and all of one block's edges, with nothing pruned."""

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Basis, Reader
from attribution.engine.bases.openings import count_keys, every_part
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.components import Components, node_names, places_of
from attribution.engine.edges import PointReadings
from attribution.engine.objective import logit_objective
from attribution.engine.through_attention import sources_of, weights_through_attention
from attribution.tracing.assembly import targets_in
from attribution.tracing.memory import Budget
from attribution.tracing.objectives import find_component
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName

_COPIES = 4  # of the vectors, while their tables are joined
_SPREAD_COPIES = 8  # of a target's gradient at every position


def components(
    basis: Basis, budget: Budget, layer: int, neurons: bool
) -> dict[str, Float[Tensor, "d_model"]]:
    found = _opened(basis, budget, 2 * layer, neurons).stream(2 * layer, basis.forward.span)
    n_bytes = len(found) * found.directions[0].nbytes
    budget.make_room(n_bytes, f"the {len(found):,} vectors of layer {layer}", "shorten the prompt")
    return dict(zip(map(str, _names(found)), found.vectors(), strict=True))


def edges(
    basis: Basis, budget: Budget, layer: int, reader: Reader, neurons: bool
) -> tuple[list[NodeName], list[NodeName], Float[Tensor, "source target"]]:
    """The names of the sources and of the targets, and the weights between them."""
    depth = 2 * layer + 2
    if reader.reading == "effect" and depth not in reader.gradients:
        raise ValueError(
            f"the effect reading needs a target that reads block {layer}'s output: use Tracer.run(graph) "
            "with a graph of one, or choose the reading decoder"
        )
    basis = _opened(basis, budget, depth, neurons)
    born = [basis.components(birth) for birth in basis.depths if birth < depth]
    sources = Components.joined(depth - 1, born) if basis.is_cumulative else born[-1]
    groups = targets_in([basis.components(birth) for birth in basis.depths if depth - 2 < birth <= depth])
    target_ids = torch.cat([group.ids for group in groups])
    what = f"a matrix of {len(sources):,} x {len(target_ids):,} edges"
    remedy = "trace with max_nodes" + (", or give neurons=False" if basis.summed and neurons else "")
    budget.make_room(2 * len(sources) * len(target_ids) * basis.forward.residuals[0].itemsize, what, remedy)

    weights = sources.directions.new_zeros(len(sources), len(target_ids))
    for piece in basis.edges(groups, reader):
        columns = places_of(piece.targets, target_ids)
        if piece.sources is sources:  # a block's targets come in order, and a slice is much the faster
            weights[:, int(columns[0]) : int(columns[-1]) + 1] = piece.weights()
        else:
            weights[places_of(piece.sources.ids, sources.ids)[:, None], columns] = piece.weights()
    return _names(sources), [name for group in groups for name in _names(group)], weights


def through_attention(
    basis: Basis, budget: Budget, nodes: list[NodeName], position: int
) -> tuple[list[NodeName], list[NodeName], Float[Tensor, "source target"]]:
    """As `edges`, for circuit-tracer's edges into some MLP features, or into logits at that position."""
    if not isinstance(basis, TranscoderBasis):
        raise ValueError("edges through attention join transcoders' features: trace with transcoders")
    readings = []
    for node in nodes:
        if node.kind == Kind.LOGIT:
            output = NodeName(Kind.LOGIT, basis.forward.n_layers + 1, position, node.index)
            readings.append(logit_objective(basis.forward, (output,), None, ()).readings)
        elif node.kind == Kind.MLP_FEATURE:
            readings += basis.readings(
                [find_component(basis, node, "it has no inputs")], Reader("encoder", {})
            )
        else:
            raise ValueError(
                f"{node} has no edges through attention: choose an MLP's feature, like L4:t732@6, or a logit"
            )
    if not readings:
        raise ValueError("there is no target: give a feature like L4:t732@6, or a logit like logit:25737")
    sources = [name for table in sources_of(basis) for name in _names(table)]
    n_bytes = 2 * len(sources) * len(nodes) * basis.forward.residuals[0].itemsize
    budget.make_room(n_bytes, f"a matrix of {len(sources):,} x {len(nodes):,} edges", "give fewer targets")
    step = max(1, basis.chunk_bytes // (_SPREAD_COPIES * basis.forward.residuals[0].nbytes))
    pieces = (PointReadings.joined(readings[start : start + step]) for start in range(0, len(readings), step))
    return sources, nodes, torch.cat([weights_through_attention(basis, piece) for piece in pieces], 1)


def _opened(basis: Basis, budget: Budget, depth: int, neurons: bool) -> Basis:
    """The basis in which any keys that are born by `depth` are opened, and perhaps any neurons."""
    x = basis.forward.residuals[0]
    n_mlps = sum(born % 2 == 0 and born <= depth for born in basis.summed) if neurons else 0
    n_neurons = n_mlps * basis.forward.transformer.blocks.shape.n_neurons * (len(x) - 1)
    count = count_keys(basis, depth) + n_neurons
    remedy = "shorten the prompt" + (", or give neurons=False" if neurons else "")
    budget.make_room(_COPIES * count * x[0].nbytes, f"{count:,} components", remedy)
    return basis.opening(every_part(basis, depth, neurons))


def _names(table: Components) -> list[NodeName]:
    return node_names(table.names)
