"""Adding the tests to a graph, with the terms that its file needs to show the tested heads."""

from dataclasses import replace

import numpy as np

from attribution.analysis.routers import router_choice
from attribution.analysis.why.question import question_of
from attribution.analysis.why.reasons import bases_of, by_sources, rivals_of
from attribution.tracing.objectives import as_asked, traced_target
from attribution.tracing.request import request_of
from attribution.tracing.state import PromptState
from attribution.tracing.stored_terms import store_terms, with_keys, with_stored
from attribution.tracing.terms import QKTerms
from graphs.io.term_merge import with_terms_of, with_tests_of
from graphs.schema.kinds import Kind
from graphs.schema.ranking import largest
from graphs.schema.tables import GraphData
from graphs.schema.why import Findings

_EXPERTS = 12  # of a mixture, whose routers' terms are stored too


def with_tests(state: PromptState, data: GraphData, found: Findings) -> GraphData:
    request = request_of(data)
    questions = [question_of(state, asked).words for asked in (request, as_asked(state.forward, request))]
    twins = [tuple(twin.token_ids) for twin in found.twins]
    is_of_graph = (found.token_ids, found.position) == (data.token_ids, request.position)
    if not is_of_graph or found.question not in questions or request.counterfactual not in ((), *twins):
        raise ValueError(
            "these tests are of another prompt, target or twin than the graph: give Tracer.why(graph)"
        )
    gradients = traced_target(state.basis, None, request.alone).gradients
    state = state.with_twin(request.counterfactual).as_in(data)
    stored = store_terms(state, data.nodes, data.edges, data.head_effects, gradients, found.triples)
    data = with_tests_of(data, replace(with_stored(state, data, stored), why=Findings(**vars(found))))
    terms = QKTerms(state, gradients)
    bases = bases_of(state, terms, by_sources(terms, {head.triple: head.rules for head in found.heads}))
    for head in sorted(found.heads, key=lambda head: head.triple):  # sources are cheapest from the lowest up
        for basis in filter(None, dict.fromkeys(["sources", head.basis])):
            data = with_keys(state, data, bases[basis], basis, head.triple, rivals_of(terms, head.triple))
    experts = np.flatnonzero(data.nodes.kind == Kind.EXPERT)
    leading = experts[largest(data.nodes.effect[experts], _EXPERTS)]
    names = (str(data.nodes.name(row)) for row in sorted(leading, key=data.nodes.layer.__getitem__))
    routers = [router_choice(state, name, None, None) for name in names]
    return with_terms_of(data, replace(data, routers=routers))
