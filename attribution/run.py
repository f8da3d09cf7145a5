"""One prompt's forward pass, which answers any number of questions about it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution import defaults
from attribution.engine.activations import Activations
from attribution.engine.edges import into_components
from attribution.engine.effects import Effects, find_effects
from attribution.engine.expansion import Expansion
from attribution.engine.objective import Objective, make_objective
from attribution.engine.qk import QKTerms
from attribution.engine.request import Request, check_reading, make_request, request_of
from attribution.engine.tracing import trace
from attribution.heads.distance import by_distance
from attribution.heads.results import DistanceProfile
from attribution.targets import Reading, Target, Token
from graphs import Graph, TermMatrix
from graphs.attention.contrasts import select_terms
from graphs.attention.rivals import Competition, competition
from graphs.graph import data_of
from graphs.terms import Versus


@dataclass(frozen=True, eq=False)
class LayerEdges:
    """Every edge through one block, unpruned."""

    sources: list[str]  # all components of the block's input
    targets: list[str]  # the features and errors of its output
    weights: Float[Tensor, "source target"]


class Run:
    """Get one from `Tracer.run`. It keeps the forward pass, and the backward pass of its latest target.

    In the run of a graph, QK terms have their effects on that graph's target.
    """

    def __init__(self, activations: Activations, graph: Graph | None = None) -> None:
        self._run, self._request = activations, None if graph is None else request_of(data_of(graph))
        self._latest: tuple[object, Effects] | None = None

    @property
    def token_ids(self) -> list[int]:
        return list(self._run.token_ids)

    @torch.no_grad()
    def components(self, layer: int) -> dict[str, Float[Tensor, "d_model"]]:
        """The vectors of a layer by name. Those at one position add up to its residual."""
        self._check(layer, self._run.model.n_layers, "residual layers")
        components = self._run.components(layer)
        n_bytes = len(components) * components.directions[0].nbytes
        self._run.make_room(
            n_bytes, f"the {len(components):,} vectors of layer {layer}", "shorten the prompt"
        )
        return dict(zip(map(str, components.names()), components.vectors(), strict=True))

    @torch.inference_mode(False)
    @torch.no_grad()
    def edges(self, layer: int, *, reading: Reading = "decoder") -> LayerEdges:
        """The weights of all edges from `layer` to `layer + 1`, as one matrix."""
        run = self._run
        self._check(layer, run.model.n_layers - 1, "blocks")
        check_reading(reading)
        sources, above = run.components(layer), run.components(layer + 1)
        targets = above[above.is_target]
        what = f"a matrix of {len(sources):,} x {len(targets):,} edges"
        run.make_room(
            2 * len(sources) * len(targets) * run.model.dtype.itemsize, what, "trace with max_nodes"
        )
        weights = torch.cat(
            [piece.weights() for piece in into_components(run, sources, targets, reading)], dim=1
        )
        return LayerEdges(list(map(str, sources.names())), list(map(str, targets.names())), weights)

    @torch.no_grad()
    def qk(self, head: str, query: int, key: int, *, versus: Versus = None) -> TermMatrix:
        """The QK terms of any head and positions, or with `versus` their contrast with other keys'."""
        run = self._run
        if versus == "rest":
            triple = run.extent.triple(head, query, key)
            n_terms = len(run.components(triple.head.layer).at(triple.query)) ** 2 * triple.query
            run.make_room(8 * n_terms, f"the {n_terms:,} terms of the other keys", "name one rival key")
        return select_terms(run.extent, self._terms, head, query, key, versus)

    @torch.no_grad()
    def rivals(self, head: str, query: int, key: int | None = None, *, top: int = 10) -> Competition:
        """The keys that compete with `key`, and the negative terms whose removal would move most attention.

        By default `key` is the one with most attention, the sink aside.
        """
        run = self._run
        triple = run.extent.triple(head, query, query if key is None else key)
        if key is None and triple.query:
            scores = run.score_rows(triple.head.layer, run.positions[triple.query, None])[
                triple.head.number, 0
            ]
            triple = triple._replace(key=1 + int(scores[1:].argmax()))
        return competition(self._terms, triple, top)

    @torch.no_grad()
    def qk_by_distance(
        self,
        head: str,
        query: int,
        key: int,
        *,
        top: int = 10,
        farthest: int | None = None,
        features_only: bool = False,
    ) -> DistanceProfile:
        """For a rotary model: the largest terms, if the key stood at each distance up to `farthest`."""
        triple = self._run.extent.triple(head, query, key)
        return by_distance(self._run, self._terms, triple, top, farthest, features_only)

    def trace(
        self,
        *,
        target: Target = None,
        against: Token | None = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading = "decoder",
    ) -> Graph:
        """As `Tracer.trace`."""
        run = self._run
        request = make_request(
            run.model, run.dictionaries, run.token_ids, target, against, position, max_nodes, reading
        )
        with torch.inference_mode(False), torch.no_grad():
            graph = trace(run, request, *self._explain(request))
        for message in graph.provenance.warnings:
            warnings.warn(message, stacklevel=2)
        return graph

    @torch.inference_mode(False)
    @torch.no_grad()
    def expand(self, graph: Graph, nodes: str | Sequence[str], *, top: int = defaults.EXPAND_INPUTS) -> Graph:
        """As `Tracer.expand`, for a graph of this prompt. Only the new nodes' edges are computed."""
        run, data = self._run, data_of(graph)
        if (data.token_ids, data.provenance.dictionaries_fingerprint) != (
            run.token_ids,
            run.dictionaries.fingerprint,
        ):
            raise ValueError("the graph is of another prompt or other dictionaries: use Tracer.run(graph)")
        request = request_of(data)
        expansion = Expansion(run, *self._explain(request), data, request.reading)
        return Graph(expansion.of([nodes] if isinstance(nodes, str) else list(nodes), top))

    @cached_property
    def _terms(self) -> QKTerms:
        with torch.inference_mode(False), torch.no_grad():
            return QKTerms(self._run, None if self._request is None else self._explain(self._request)[1])

    def _explain(self, request: Request) -> tuple[Objective, Effects]:
        objective = make_objective(self._run, request)
        same = objective.outputs, request.against, request.direction.tolist(), request.reading
        if self._latest is None or self._latest[0] != same:
            self._latest = None  # so that two backward passes are never held
            self._latest = same, find_effects(self._run, objective)
        return objective, self._latest[1]

    def _check(self, layer: int, last: int, what: str) -> None:
        if not 0 <= layer <= last:
            raise ValueError(f"layer {layer} does not exist: {self._run.model.name} has {what} 0-{last}")
