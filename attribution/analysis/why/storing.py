"""Adding the tests to a graph, with the terms that its file needs to show the tested heads."""

from dataclasses import replace

from attribution.analysis.why.question import question_of
from attribution.analysis.why.reasons import by_sources, rivals_of
from attribution.tracing.objectives import as_asked, traced_target
from attribution.tracing.request import request_of
from attribution.tracing.state import PromptState
from attribution.tracing.stored_terms import by_triple, store_terms
from attribution.tracing.terms import QKTerms
from graphs.schema.tables import GraphData, shown_units, with_tests_of
from graphs.schema.why import Findings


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
    terms = by_sources(QKTerms(state, gradients), {head.triple: head.rules for head in found.heads})
    triples = sorted(
        look._replace(key=k) for look in found.triples for k in (look.key, *rivals_of(terms, look))
    )
    tested = replace(
        data,
        **vars(stored),
        why=Findings(**vars(found)),
        source_matrices=by_triple(terms, triples),
        twin_source_matrices=by_triple(QKTerms(state.twin).like(terms), triples) if state.twin else {},
    )
    features, spellings = state.labels.extract(shown_units(data.nodes, tested.described_matrices))
    return with_tests_of(data, replace(tested, features=features, spellings=spellings))
