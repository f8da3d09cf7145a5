"""Adding the tests to a graph, with the terms that its file needs to show the tested heads."""

from dataclasses import replace

from attribution.analysis.why.reasons import rivals_of
from attribution.tracing.objectives import traced_target
from attribution.tracing.request import request_of
from attribution.tracing.state import PromptState
from attribution.tracing.stored_terms import by_triple, store_terms
from attribution.tracing.terms import QKTerms
from graphs.explanation import HEADS
from graphs.schema.tables import GraphData, shown_units
from graphs.schema.why import Findings


def with_tests(state: PromptState, data: GraphData, found: Findings) -> GraphData:
    request = request_of(data)
    gradients = traced_target(state.basis, None, request.alone).gradients
    state = state.with_twin(request.counterfactual).as_in(data)
    leading = [*found.triples, *data.ranking.triples[:HEADS]]
    stored = store_terms(state, data.nodes, data.edges, data.head_effects, gradients, leading)

    terms = QKTerms(state, gradients).in_basis("sources")
    needed = [p for head in found.heads for rule in head.rules for p in rule.positions]
    terms = terms.with_sources([*needed, *(p for look in found.triples for p in look[1:])])
    triples = sorted(
        look._replace(key=k) for look in found.triples for k in (look.key, *rivals_of(terms, look))
    )
    data = replace(
        data,
        **vars(stored),
        why=Findings(**vars(found)),
        source_matrices=by_triple(terms, triples),
        twin_source_matrices=by_triple(QKTerms(state.twin).like(terms), triples) if state.twin else {},
        provenance=replace(data.provenance, revisions=[*data.provenance.revisions, "tested its heads"]),
    )
    features, spellings = state.labels.extract(shown_units(data.nodes, data.described_matrices))
    return replace(data, features=features, spellings=spellings | data.spellings)
