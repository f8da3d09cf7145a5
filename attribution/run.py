"""One prompt's forward pass, which answers any number of questions about it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.heads.distance import by_distance
from attribution.analysis.heads.results import DistanceProfile
from attribution.analysis.routers import router_choice
from attribution.engine.bases.basis import Reader
from attribution.engine.tensors import TENSORS
from attribution.inputs import defaults, limits
from attribution.inputs.arguments import listed
from attribution.inputs.targets import Against, Estimate, Reading, Target
from attribution.models.guard import uses_model
from attribution.models.model import Prompt
from attribution.tracing import whole_layers
from attribution.tracing.expansion import expand
from attribution.tracing.objectives import TracedTarget, make_objective, traced_target
from attribution.tracing.provenance import check_traced_with
from attribution.tracing.request import TraceRequest, check_exists, chosen_reading, make_request, request_of
from attribution.tracing.state import PromptState
from attribution.tracing.stored_terms import with_keys
from attribution.tracing.terms import QKTerms, SideBases
from attribution.tracing.trace import check_size, trace
from graphs import Graph, TermMatrix
from graphs.graph import data_of
from graphs.qk.contrasts import TermDifferences, rival_keys, select_terms, strongest_rivals
from graphs.qk.rivals import Competition, competition
from graphs.qk.sources import MatrixSource, QKBasis, Whose, basis_name, whose_terms
from graphs.schema.kinds import Kind
from graphs.schema.metrics import Measure
from graphs.schema.names import NodeName, whole_number
from graphs.schema.routers import RouterChoice
from graphs.schema.tables import GraphData
from graphs.schema.terms import Versus


@dataclass(frozen=True, eq=False)
class LayerEdges:
    """Every edge through one block, or into some targets, unpruned."""

    sources: list[str]  # all components that the block reads
    targets: list[str]  # the features and errors of its output, or with no dictionaries what it writes
    weights: Float[Tensor, "source target"]
    _source_nodes: list[NodeName] = field(repr=False)


def _layer_edges(sources: list[NodeName], targets: list[NodeName], weights: Tensor) -> LayerEdges:
    return LayerEdges(list(map(str, sources)), list(map(str, targets)), weights, sources)


class Run:
    """Get one from `Tracer.run`. It keeps the forward pass, and the backward pass of its latest target.

    In the run of a graph, QK terms have their effects on that graph's target, and are less its twin's if
    it has one. All else is of the prompt alone.
    """

    def __init__(self, state: PromptState, graph: Graph | None = None) -> None:
        self._state = state
        self._model = state.model
        self._request = None if graph is None else request_of(data_of(graph))
        self._twinned = state
        self._latest: tuple[object, TracedTarget] | None = None

    @property
    def token_ids(self) -> list[int]:
        return list(self._state.token_ids)

    @uses_model
    def tensor(self, name: str, layer: int | None = None) -> Tensor:
        """A copy of one layer's activations, or with no `layer` of every layer's along a new first axis.

        The names are `residual`, `query`, `key`, `value`, `scores`, `pattern`, `z`, `head_output`,
        `attention_output`, `mlp_input`, `neurons`, `mlp_output` and `logits`, and in a mixture of experts
        `router_logits` and `router_weights`. Positions come first, and then any heads, but that scores and
        patterns are head x query x key. Queries and keys are after any rotation. `residual` has one more
        layer than the blocks. `logits` are by default those of the last.
        """
        if not isinstance(name, str) or name not in TENSORS:
            raise ValueError(f"there is no tensor {name!r:.60}: choose one of {', '.join(TENSORS)}")
        model, budget = self._model, self._state.budget
        is_stream = name in ("residual", "logits")
        last = model.n_layers - (not is_stream)
        if layer is None and name == "logits":
            layer = last
        layers = range(last + 1) if layer is None else [whole_number(layer, "a layer")]
        self._check(layers[0] if layers else 0, last, "residual layers" if is_stream else "blocks")
        n = len(self._state.token_ids)
        widths = {"scores": n, "pattern": n, "head_output": model.d_model}
        width = {"logits": model.vocabulary.size, "neurons": model.n_neurons}.get(name, model.d_model)
        size = n * (model.n_heads * widths[name] if name in widths else width) * model.dtype.itemsize
        budget.make_room(2 * len(layers) * size, f"the tensor {name}", "ask for one layer at a time")
        found = torch.stack([TENSORS[name](self._state.forward, one) for one in layers])
        return found if layer is None else found[0]

    @uses_model
    def components(self, layer: int, *, neurons: bool = True) -> dict[str, Float[Tensor, "d_model"]]:
        """The vectors of a layer by name. Those at one position add up to its residual.

        With no dictionaries they are each head's write from each key, and each neuron or with `neurons=False`
        each MLP.
        """
        self._check(layer, self._state.model.n_layers, "residual layers")
        return whole_layers.components(self._state.basis, self._state.budget, layer, neurons)

    @uses_model
    def edges(self, layer: int, *, reading: Reading = "decoder", neurons: bool = True) -> LayerEdges:
        """The weights of all edges through block `layer`, as one matrix.

        The `effect` reading needs a target, and so the run of a graph. `neurons` is as in `components`.
        """
        self._check(layer, self._state.model.n_layers - 1, "blocks")
        gradients = None
        if self._request and reading == "effect":
            gradients = self._explain(self._request.alone).gradients.real
        state = self._state
        reader = Reader(chosen_reading(reading, state.dictionaries), gradients or {})
        return _layer_edges(*whole_layers.edges(state.basis, state.budget, layer, reader, neurons))

    @uses_model
    def edges_through_attention(self, targets: str | Sequence[str]) -> LayerEdges:
        """With transcoders: circuit-tracer's edges into features such as `L4:t732@6`, or into `logit:25737`.

        Each is from an embedding, or from a feature or an error of an MLP, and is summed over all paths
        through frozen attention and skip terms. Into a feature it is a part of the pre-activation.
        """
        names = listed(targets, "targets", limits.TARGETS)
        position = self._request.position if self._request else len(self._state.token_ids) - 1
        state = self._state
        nodes = list(dict.fromkeys(map(state.extent.node, names)))
        for node in nodes:
            if node.kind == Kind.LOGIT:
                state.model.vocabulary.checked(node.index)
            elif state.dictionaries is not None and state.dictionaries.sublayers:
                check_exists(state.model, state.dictionaries, node)
        return _layer_edges(*whole_layers.through_attention(state.basis, state.budget, nodes, position))

    @uses_model
    def qk(
        self,
        head: str,
        query: int,
        key: int,
        *,
        versus: Versus = None,
        basis: SideBases = None,
        neurons: int = 0,
        of: Whose | None = None,
    ) -> TermMatrix:
        """The QK terms of any head and positions, or with `versus` their contrast with other keys'.

        `basis` is `features`, `writes`, `sources`, or one for each side as in `writes,features`. On a side
        that is by writers, `neurons` takes that many of the leading neurons out of their MLPs.
        A `Direction` splits both sides along it, and a pair such as `(direction, "writes")` each side.
        Against a twin the terms are the `difference`, unless they are `of` the `prompt` or the `twin`.
        """
        state = self._state
        triple = state.extent.triple(head, query, key)
        rivals = rival_keys(state.extent, triple, versus)
        counterfactual = self._request.counterfactual if self._request else ()
        of = whose_terms(of, bool(counterfactual))
        twinned = self._with_twin(() if of == "prompt" else counterfactual)
        terms = self._terms.as_in(twinned).in_basis(basis).opening_sources(triple, rivals)
        if neurons:
            terms = terms.opening_neurons(triple, rivals, neurons)
        if versus == "rest":
            n_terms = terms.size(triple, neurons) * len(rivals)
            state.budget.make_room_on_host(
                8 * n_terms, f"the {n_terms:,} terms of the other keys", "name one rival key"
            )
        source: MatrixSource = terms
        if twinned.twin is not None:
            of_twin = QKTerms(twinned.twin).like(terms)
            source = of_twin if of == "twin" else TermDifferences(terms, of_twin)
        return select_terms(state.extent, source, head, query, key, versus)

    @uses_model
    def router(self, expert: str, *, versus: int | None = None, basis: QKBasis = None) -> RouterChoice:
        """In a mixture: why the router chose an expert such as `L4:e12@6`, or did not, over expert `versus`.

        By default that is the best expert that was not chosen, or else the weakest one that was. The terms
        are of the prompt alone, by `features`, `writes` or `sources`, which is the default with no
        dictionaries.
        """
        return router_choice(self._state, expert, versus, basis)

    @uses_model
    def rivals(
        self, head: str, query: int, key: int | None = None, *, top: int = 10, basis: SideBases = None
    ) -> Competition:
        """The keys that compete with `key`, and the negative terms whose removal would move most attention.

        By default `key` is the one with most attention, the sink aside.
        """
        triple = self._state.extent.triple(head, query, query if key is None else key)
        if key is None and triple.query:
            triple = triple._replace(key=1 + int(self._terms.scores(triple)[1:].argmax()))
        rivals = strongest_rivals(self._terms.scores(triple), triple.key, top)
        return competition(self._terms.in_basis(basis).opening_sources(triple, rivals), triple, top)

    @uses_model
    def qk_by_distance(
        self,
        head: str,
        query: int,
        key: int,
        *,
        top: int = 10,
        farthest: int | None = None,
        features_only: bool = False,
        basis: SideBases = None,
        versus: Versus = None,
    ) -> DistanceProfile:
        """For a rotary model: the largest terms, if the key stood at each distance up to `farthest`.

        With `versus` they are its contrast with other keys, which stay where they are.
        """
        shown = self.qk(head, query, key, versus=versus, basis=basis, of="prompt")
        triple = self._state.extent.triple(head, query, key)
        rivals = rival_keys(self._state.extent, triple, versus)
        terms = self._terms.in_basis(basis).opening_sources(triple, rivals)
        return by_distance(self._model, terms, triple, shown, top, farthest, features_only)

    @uses_model
    def trace(
        self,
        *,
        target: Target = None,
        against: Against = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading | None = None,
        metric: Measure | None = None,
        counterfactual: Prompt | None = None,
        estimate: Estimate | None = None,
        steps: int | None = None,
    ) -> Graph:
        """As `Tracer.trace`."""
        state = self._state
        request = make_request(
            state.model,
            state.dictionaries,
            state.token_ids,
            target=target,
            against=against,
            position=position,
            max_nodes=max_nodes,
            reading=reading,
            metric=metric,
            counterfactual=counterfactual,
            estimate=estimate,
            steps=steps,
        )
        if request.token_ids != state.token_ids:  # an answer is fed
            return traced(Run(state.of_tokens(request.token_ids, state.budget)), request)
        if state.basis.summed:  # whose edges can be counted only after the sums have been opened
            check_size(state.model, state.dictionaries, request, state.budget)
        return traced(self, request)

    @uses_model
    def expand(self, graph: Graph, nodes: str | Sequence[str], *, top: int = defaults.EXPAND_INPUTS) -> Graph:
        """As `Tracer.expand`, for a graph of this prompt. Only the new nodes' edges are computed."""
        state = self._state
        data = data_of(graph)
        if data.token_ids != state.token_ids:
            raise ValueError("the graph is of another prompt: use Tracer.run(graph)")
        check_traced_with(data.provenance, state.model, state.dictionaries)
        names = [nodes] if isinstance(nodes, str) else list(nodes)
        request = request_of(data)
        return Graph(
            expand(self._with_twin(request.counterfactual), self._explain(request), data, names, top)
        )

    @uses_model
    def _with_terms(
        self, data: GraphData, head: str, query: int, key: int, versus: Versus, basis: QKBasis
    ) -> GraphData:
        """Its graph, with the matrices that `qk` is worked out from."""
        state = self._with_twin(data.provenance.counterfactual)
        triple = state.extent.triple(head, query, key)
        name = basis_name(basis, state.basis.name)
        rivals = sorted(
            rival_keys(state.extent, triple, versus), key=lambda k: -self._terms.scores(triple)[k]
        )
        if all(triple._replace(key=k) in data.matrices_in(name) for k in (triple.key, *rivals)):
            return data
        terms = self._terms.as_in(state).in_basis(basis).opening_sources(triple, rivals)
        return with_keys(state, data, terms, name, triple, rivals)

    @cached_property
    def _terms(self) -> QKTerms:
        request = self._request
        if request is None or not (request.metric is None or request.metric.is_runnable):
            return QKTerms(self._state)
        return QKTerms(self._state, self._explain(request.alone).gradients)

    def _with_twin(self, token_ids: Sequence[int]) -> PromptState:
        """It keeps the latest twin's pass."""
        if not token_ids:
            return self._state
        if self._twinned.twin is None or self._twinned.twin.token_ids != list(token_ids):
            self._twinned = self._state  # so that two are never held
            self._twinned = self._state.with_twin(token_ids)
        return self._twinned

    def _explain(self, request: TraceRequest) -> TracedTarget:
        objective = make_objective(self._state.basis, request)
        same = (
            objective.outputs,
            request.weights,
            request.against,
            request.direction.tolist(),
            request.reading,
            request.metric and (request.metric.metric, request.metric.function),
            request.counterfactual,
            request.steps,
        )
        if self._latest is None or self._latest[0] != same:
            self._latest = None  # so that two backward passes are never held
            state = self._with_twin(request.counterfactual)
            self._latest = same, traced_target(state.basis, state.twin_basis, request, objective)
        return self._latest[1]

    def _check(self, layer: int, last: int, what: str) -> None:
        if not 0 <= layer <= last:
            name = self._state.model.name or "the model"
            raise ValueError(f"layer {layer} does not exist: {name} has {what} 0-{last}")


def traced(run: Run, request: TraceRequest) -> Graph:
    """The graph of a request that has been checked."""
    graph = trace(run._with_twin(request.counterfactual), request, run._explain(request))
    for message in graph.provenance.warnings:
        warnings.warn(message, stacklevel=4)
    return graph


def state_of(run: Run) -> PromptState:
    """For the live viewer and the commands, which describe the components that they show."""
    return run._state
