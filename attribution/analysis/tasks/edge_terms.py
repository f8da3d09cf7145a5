"""The QK terms of one edge into a query or a key, over a task's prompts.

The edge's source is one writer of its side. The head's other side is split by the tokens that it came from.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.pairs import RIVALS
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.results import EdgeTerm, EdgeTerms, Mean
from attribution.analysis.tasks.samples import Sample
from attribution.analysis.tasks.sums import Sums
from attribution.analysis.tasks.task_places import look_in, places_in
from attribution.engine.components import Components, node_names
from attribution.engine.qk import QKSide
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from graphs.qk.contrasts import contrast_weights, strongest_rivals
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.wiring import Wire

_PROMPTS = 32  # since a prompt's sources take a pass for each of its tokens
_OTHERS = {
    Kind.SOURCE_POSITIONS: ("positions", "the positions"),
    Kind.SOURCE_REST: ("rest", "all other tokens"),
    Kind.BIAS: ("bias", "the biases"),
}


def edge_terms(passes: Passes, wire: Wire, query: str, key: str) -> EdgeTerms | None:
    """`None` if the head has no other key to choose in any prompt."""
    cases = passes.rows.cases
    head = Head(wire.receiver.layer, wire.receiver.index)
    looks = {case: look for case in cases if (look := look_in(passes.model, case, head, query, key))}
    passes.run("Finding the edge's terms", list(looks)[:_PROMPTS], partial(_add_terms, passes, wire, looks))
    sums = passes.sums
    sample = Sample(sums, [case for case in looks if (case.number,) in sums["prompts with terms"]])
    if not sample.n:
        return None
    labels = {name: f"from {place.label}" for name, place in places_in(passes.model, cases).items()}
    labels |= dict(_OTHERS.values())
    table = sums["edge terms"]
    terms = [
        EdgeTerm(
            other,
            labels[other],
            Mean(*sample.mean("edge terms", (other,), 0)),
            Mean(*sample.mean("edge terms", (other,), 1)),
            on_rivals=bool(abs(change - on_key) > abs(on_key)),
        )
        for (other,), (_, change, on_key) in sorted(table.items(), key=lambda item: -abs(item[1][1]))
    ]
    lead, term, change = (Mean(*sample.mean("edge totals", (), cell)) for cell in range(3))
    return EdgeTerms(query, key, sample.n, lead, term, change, terms)


def _add_terms(passes: Passes, wire: Wire, looks: Mapping[Case, Triple], cases: Sequence[Case]) -> Sums:
    sums = Sums()
    for case, states in zip(cases, passes.states(cases, passes.contrasted(cases)), strict=True):
        _add_prompt(sums, case, wire, looks[case], states)
    return sums


def _add_prompt(sums: Sums, case: Case, wire: Wire, look: Triple, states: Sequence[PromptState]) -> None:
    head, query, key = look
    terms = QKTerms(states[0]).in_basis("sources")
    scores = terms.scores(look)
    if not (rivals := strongest_rivals(scores, key, RIVALS)):
        return
    terms = terms.opening_sources(look, rivals)
    attention = terms.forward.block(head.layer).attention
    weights = torch.from_numpy(contrast_weights(scores, key, rivals, attention.soft_cap))
    positions = {"query": [query], "key": sorted([key, *rivals])}
    own: QKSide = "query" if wire.side == "query" else "key"
    other: QKSide = "key" if own == "query" else "query"

    def parts(side: QKSide, table: Components) -> Float[Tensor, "2 component d_head"]:
        """As the lead weighs them, and as the key's own score does. The prompt's norms are held."""
        projected = terms.frozen(head, side).project(table).cpu()
        weight = weights[table.position.cpu(), None] if side == "key" else projected.new_ones(1)
        return torch.stack([projected * weight, projected * (weight == 1)])

    def written(state: PromptState) -> Float[Tensor, "2 d_head"]:
        table = state.bases["writes"].stream(2 * head.layer, positions[own])
        source = wire.source
        is_source = (
            (table.kind == source.kind) & (table.layer == source.layer) & (table.index == source.index)
        )
        return parts(own, table[is_source]).sum(1)

    ours, theirs = map(written, states)
    facing = Components.joined(
        2 * head.layer, [terms.components(other, head.layer, p) for p in positions[other]]
    )
    facing = facing[facing.kind != Kind.DISTANCE]  # which no source meets
    whole, on_key = parts(other, facing)
    change = ours - theirs
    found = attention.scale * torch.stack([whole @ ours[0], whole @ change[0], on_key @ change[1]], dim=1)
    names = (
        case.places[node.index] if node.kind == Kind.SOURCE else _OTHERS[node.kind][0]
        for node in node_names(facing.names)
    )
    keys = positions["key"]
    sums.of(case.number).add_each("edge terms", ((name,) for name in names), found)
    lead = float(weights[keys].numpy() @ scores[keys])
    sums.of(case.number).add("edge totals", (), [lead, *found.sum(0)[:2].tolist()])
    sums.add("prompts with terms", (case.number,), 1)
