"""Why a router chose one expert over another: the exact terms of the difference of their logits.

A logit is linear in the normalised stream. With the norm's denominator held, as for one side of a score, the
difference is therefore a sum over the stream's components.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Splitting
from attribution.engine.bases.sources import ALL_LISTED, SourceBasis
from attribution.engine.components import Components, named, node_names
from attribution.models.sublayers.experts import Experts, routing_of
from attribution.models.transfers import exact
from attribution.tracing.request import check_exists
from attribution.tracing.state import PromptState
from graphs.qk.sources import QKBasis, side_bases
from graphs.schema.frames import Records
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName, whole_number
from graphs.schema.routers import RouterChoice, RouterTerm


def router_choice(state: PromptState, name: str, versus: int | None, basis: QKBasis) -> RouterChoice:
    if not isinstance(name, str) or (node := NodeName.match(name)) is None or node.kind != Kind.EXPERT:
        raise ValueError(f"{name!r:.60} is not an expert at a position: write one like L4:e12@6")
    node = state.extent.check_node(node)
    check_exists(state.model, None, node)
    splitting, other = side_bases(basis or (None if state.dictionaries else "sources"), state.basis.name)
    if splitting != other:
        raise ValueError(f"a router reads one stream, and {basis} is two bases: give one")
    mlp = state.forward.block(node.layer).mlp
    assert isinstance(mlp, Experts)
    at = state.forward.block_pass(node.layer).mlp
    routing = routing_of(at)
    logits = routing.logits[node.position].tolist()
    weights = dict(zip(*(v[node.position].tolist() for v in (routing.chosen, routing.weights)), strict=True))
    rival = _rival(logits, list(weights), node.index, versus)

    both = mlp.router.linear.columns(routing.chosen.new_tensor([node.index, rival]))
    signs = both.bias.new_tensor([1, -1])
    reading = mlp.norm.frozen_transposed(both.weight @ signs, at.input[node.position])
    parts = _stream(state, state.splittings[splitting], node.layer, node.position, reading)
    values = (exact(parts.vectors()) @ exact(reading)).cpu()
    values[(parts.kind == Kind.BIAS).cpu()] += float(both(mlp.norm.bias) @ signs)
    components = state.labels.components(node_names(parts.names), parts.activation.tolist())
    bias = "biases, and what heads write by resting on the sink" if splitting == "writes" else "biases"
    terms = [
        RouterTerm(component.name, bias if component.kind == "bias" else component.label, value)
        for component, value in zip(components, values.tolist(), strict=True)
    ]
    by_size = Records(sorted(terms, key=lambda term: -abs(term.value)))
    margin = logits[node.index] - logits[rival]
    return RouterChoice(node.layer, node.position, node.index, rival, logits, weights, margin, by_size)


def _rival(logits: list[float], chosen: list[int], expert: int, versus: int | None) -> int:
    """By default, the one that it would first change places with."""
    others = [other for other in range(len(logits)) if other != expert]
    if versus is None and others:
        left_out = [other for other in others if other not in chosen]
        return max(left_out or others, key=logits.__getitem__) if expert in chosen else chosen[-1]
    if versus is None or (versus := whole_number(versus, "a rival expert")) not in others:
        raise ValueError(
            f"expert {versus} is no rival of {expert}: choose another from 0 to {len(logits) - 1}"
        )
    return versus


def _stream(
    state: PromptState, basis: Splitting, layer: int, position: int, reading: Float[Tensor, "d_model"]
) -> Components:
    """What the router reads, which is after its block's attention."""
    depth = 2 * layer + 1
    if isinstance(basis, SourceBasis):
        if not basis.is_whole:
            at = state.forward.positions[position, None]
            listed = torch.cat([at, basis.leading(depth, at, reading[None], ALL_LISTED // 2)])
            basis = basis.opening(named(Kind.SOURCE, 0, listed, listed))
        state.budget.make_room(basis.held_bytes, "the sources", "choose another basis")
    elif not basis.summed:  # the stream's features are of the block's input, so its heads stand beside them
        parts = basis.stream(depth - 1, [position])
        before, after = (state.bases["writes"].stream(own, [position]) for own in (depth - 1, depth))
        biases = [side[side.kind == Kind.BIAS] for side in (parts, after, before)]
        bias = Components.of(
            depth, biases[0].names, biases[0].vectors() + biases[1].vectors() - biases[2].vectors()
        )
        return Components.joined(depth, [parts[parts.kind != Kind.BIAS], after[after.born == depth], bias])
    return basis.stream(depth, [position])
