"""Computing term matrices: the engine's QK terms, with their labels and the attention that they explain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Splitting
from attribution.engine.bases.openings import head_layers, leading_neurons
from attribution.engine.bases.sources import SourceBasis
from attribution.engine.bases.subspaces import SubspaceBasis, orthonormal
from attribution.engine.components import Components, named, node_ids, node_names, places_of, summed, unit_ids
from attribution.engine.gradients import Gradients, score_gradients
from attribution.engine.qk import FrozenSide, QKSide, score_terms, with_distances
from attribution.engine.term_cosines import term_cosines
from attribution.inputs.targets import Direction
from attribution.models.transfers import exact, fetched
from attribution.tracing.state import PromptState
from graphs import Component, TermMatrix
from graphs.qk.contrasts import contrast_weights
from graphs.qk.rivals import inhibitory
from graphs.qk.sources import QKBasis, side_bases
from graphs.schema.kinds import SUBLAYER_FEATURES, Kind
from graphs.schema.names import Head, Triple
from graphs.schema.softmax import Floats, attention_gained, softmax

SideBases = QKBasis | Direction | tuple[QKBasis | Direction, QKBasis | Direction]

_SEARCHED_TERMS = 2**21  # at a time
_MOST_HELD = 256  # rows of attention, and tables of components
_MATRICES_AT_A_TIME = 32
_FLOAT32_BITS = 24


def _without_noise(terms: Floats) -> Floats:
    """Rounds to what float32 resolves in a score of 1, or in the largest term if that is smaller.

    The components are in float32, so later digits say nothing, and they would be most of a graph's file.
    """
    _, exponent = np.frexp(min(0.5, np.abs(terms).max(initial=0)))
    step = np.ldexp(1.0, exponent - _FLOAT32_BITS)
    return np.rint(terms / step) * step


def _with_rest(side: Components, listed: Int[Tensor, "unit"]) -> Components:
    """One position's components, with one sum in place of all features of sublayers but those listed."""
    is_left = side.is_among(SUBLAYER_FEATURES) & ~torch.isin(unit_ids(side.names), listed)
    if not is_left.any():
        return side
    rest = side[is_left].vectors().sum(0, keepdim=True)
    name = named(Kind.REST, side.depth // 2, side.position[:1])
    return Components.joined(side.depth, [side[~is_left], Components.of(side.depth, name, rest)])


@dataclass(frozen=True)
class _Query:
    """What all keys of one head and query share."""

    scores: Floats
    attention: Floats
    value_norms: Floats
    gradients: Floats | None
    effects: Floats | None  # of each query component, through all keys
    attention_without: Floats  # query component x key
    soft_cap: float | None
    sink_logit: float | None


class QKTerms:
    """The `TermSource` that computes. Many matrices share a side or a row, so the latest are kept.

    `bases` are those of the query and the key side. By default both are the features, or with no
    dictionaries, whole heads and MLPs.
    """

    def __init__(
        self,
        state: PromptState,
        gradients: Gradients | None = None,
        bases: Sequence[Splitting] | None = None,
        listed: Int[Tensor, "unit"] | None = None,
    ) -> None:
        self._state = state
        self.forward = state.forward
        self._gradients = gradients
        self._listed = listed  # the features of sublayers that have rows of their own, if not all
        default = state.bases[state.basis.name]
        self._bases: dict[QKSide, Splitting] = dict(
            zip(("query", "key"), bases or (default, default), strict=True)
        )
        self._rows: dict[tuple[int, int], Float[Tensor, "2_or_3 head key"]] = {}
        self._components: dict[tuple[Splitting, int, int], Components] = {}
        self._tables: dict[Components, tuple[Component, ...]] = {}
        self._records: dict[int, Component] = {}  # by node id: what lasts is in many layers' tables
        self._layer = -1  # the one that the next two are for
        self._frozen: dict[tuple[int, QKSide], FrozenSide] = {}
        self._sides: dict[tuple[int, QKSide, int], Tensor] = {}
        self._queries: dict[tuple[Head, int], _Query] = {}  # of the latest matrices

    def in_basis(self, basis: SideBases) -> "QKTerms":
        """The terms of the same prompt in the basis that a user named, or along their directions."""
        state = self._state
        sides = basis if isinstance(basis, tuple | list) else (basis, basis)
        if len(sides) != 2:
            raise ValueError(
                f"there are {len(sides)} bases: give one, or one for the query and one for the key"
            )

        def splitting(number: int, given: object) -> Splitting:
            if isinstance(given, Direction):
                return SubspaceBasis(self.forward, int(given.layer), orthonormal(state.model, given))
            if not isinstance(given, str | None):
                raise ValueError(
                    f"a {type(given).__name__} is no basis: give a name, or Direction(vector, layer)"
                )
            return state.splittings[side_bases(given, state.basis.name)[number]]

        return self._with_bases([splitting(*side) for side in enumerate(sides)])

    def facing(self, other: "QKTerms") -> "QKTerms":
        """The terms of its own query side against the other's key side."""
        return self._with_bases([self._bases["query"], other._bases["key"]])

    def as_in(self, state: PromptState) -> "QKTerms":
        """The terms of the same prompt, with the components that another state of it has."""
        return self if state.basis is self._state.basis else QKTerms(state, self._gradients)

    def like(self, other: "QKTerms") -> "QKTerms":
        """The terms of this prompt in the bases that another's are in, with the same parts opened."""

        def ours(basis: Splitting) -> Splitting:
            if isinstance(basis, SubspaceBasis):
                return basis.on(self.forward)
            return self._state.splittings[basis.name].opening(basis.opened)

        return self._with_bases(list(map(ours, other._bases.values())))

    def listing(self, units: Int[Tensor, "unit"]) -> "QKTerms":
        """The terms in which all features of sublayers but these are one row, or one column."""
        other = QKTerms(self._state, self._gradients, list(self._bases.values()), units)
        other._rows = self._rows
        return other

    def leading_units(self, triple: Triple, rivals: Sequence[int], count: int) -> Int[Tensor, "unit"]:
        """On each side, those with the largest terms, and the largest terms and marginals against a rival."""
        head, query, key = triple
        at_query = self._bases["query"].stream(2 * head.layer, [query])
        at_keys = self._bases["key"].stream(2 * head.layer, sorted([key, *rivals[:1]]))
        projected = self.frozen(head, "key").project(at_keys).cpu()
        is_at_key = (at_keys.position == key).cpu()[:, None]
        signed = torch.stack([projected * is_at_key, projected.where(is_at_key, -projected)], dim=1)
        columns, keys = summed(unit_ids(at_keys.names).cpu(), signed.float())
        queries = self.frozen(head, "query").project(at_query).float().cpu()
        at_key, contrast = (queries @ side.T for side in keys.unbind(1))
        found = []
        for axis, units in ((1, unit_ids(at_query.names).cpu()), (0, columns)):
            sizes = torch.stack(
                [at_key.abs().amax(axis), contrast.abs().amax(axis), contrast.sum(axis).abs()]
            )
            found.append(units[sizes.topk(min(count, len(units))).indices.flatten()])
        return torch.cat(found).to(at_query.names.device)

    def opening_neurons(self, triple: Triple, rivals: Sequence[int], count: int) -> "QKTerms":
        """The terms with `count` neurons taken out of their MLPs on each side: those of largest marginal."""
        if count < 0:
            raise ValueError(f"neurons is {count}: ask for zero or more")
        if self._state.bases["writes"] not in self._bases.values():
            raise ValueError("neurons are parts of MLPs, which only writers show: choose the basis writes")
        bases = []
        for side, basis in self._bases.items():
            positions, readings = self._lead_readings(triple, rivals, side)
            neurons = leading_neurons(self.forward, triple.head.layer, readings, positions, count)
            bases.append(basis.opening(neurons))
        return self._with_bases(bases)

    def opening_sources(self, triple: Triple, rivals: Sequence[int]) -> "QKTerms":
        """In a long prompt, the terms with the tokens of largest marginal taken out of the sum of sources."""
        sources = self._state.splittings["sources"]
        assert isinstance(sources, SourceBasis)
        sides = [side for side, basis in self._bases.items() if basis is sources]
        if sources.is_whole or not sides:
            return self
        found = (
            sources.leading(2 * triple.head.layer, *self._lead_readings(triple, rivals, s)) for s in sides
        )
        return self.with_sources(torch.cat(list(found)).tolist())

    def with_sources(self, positions: Sequence[int]) -> "QKTerms":
        """The terms in which the tokens at these positions are sources of their own too."""
        at = self.forward.positions[list(positions)]
        sources = next(basis for basis in self._bases.values() if basis.name == "sources")
        sources = sources.opening(named(Kind.SOURCE, 0, at, at))
        assert isinstance(sources, SourceBasis)
        self._state.budget.make_room(sources.held_bytes, "the sources", "choose another basis")
        return self._with_bases([sources if b.name == "sources" else b for b in self._bases.values()])

    def _lead_readings(
        self, triple: Triple, rivals: Sequence[int], side: QKSide
    ) -> tuple[Int[Tensor, "n"], Float[Tensor, "n d_model"]]:
        """Where and how the key's lead over its rivals reads the stream on one side, with the other held."""
        head, query, key = triple
        attention = self.forward.block(head.layer).attention
        heads = self.forward.block_pass(head.layer).attention.heads
        keys = [key, *rivals]
        other = exact(heads.key[head.number, keys] if side == "query" else heads.query[head.number, query])
        found = contrast_weights(self.scores(triple), key, rivals, attention.soft_cap)
        weights = torch.from_numpy(found[keys]).to(other.device)
        if side == "query":
            facing = {query: weights @ other}
        else:
            facing = dict(zip(keys, weights[:, None] * other, strict=True))
        readings = torch.stack([self.frozen(head, side).reading(other, p) for p, other in facing.items()])
        model = self._state.model
        return self.forward.positions[list(facing)], readings.to(model.dtype).to(model.device)

    def matrix(self, triple: Triple) -> TermMatrix:
        return self._batch([triple])[0]

    def matrices(self, triples: Sequence[Triple]) -> list[TermMatrix]:
        found: list[TermMatrix] = []
        for start in range(0, len(triples), _MATRICES_AT_A_TIME):
            self.prepare(batch := triples[start : start + _MATRICES_AT_A_TIME])
            found += self._batch(batch)
        return found

    def _batch(self, triples: Sequence[Triple]) -> list[TermMatrix]:
        """All is worked out on the device, and then copied to the host together."""
        self.prepare_rows(triples)
        sides, terms, of_queries = [], [], {}
        for head, query, key in triples:
            sides += [self.components("query", head.layer, query), self.components("key", head.layer, key)]
            scale = self.forward.block(head.layer).attention.scale
            terms.append(score_terms(self._side(head, "query", query), self._side(head, "key", key), scale))
            if (head, query) not in of_queries and (head, query) not in self._queries:
                of_queries[head, query] = self._against_all_keys(head, query)
        on_host = (tensor.numpy() for tensor in fetched([*chain(*of_queries.values()), *terms]))
        rows = self._queries | {at: self._query(*at, *islice(on_host, 3)) for at in of_queries}
        self._queries = {(head, query): rows[head, query] for head, query, _ in triples}
        records = self._records_of(sides)
        is_rounded = self._state.model.dtype == torch.float32
        return [
            TermMatrix(
                head=str(head),
                query=query,
                key=key,
                queries=queries,
                keys=keys,
                values=_without_noise(values) if is_rounded else values,
                score_row=row.scores,
                attention_row=row.attention,
                value_norms=row.value_norms,
                gradient_row=row.gradients,
                query_effects=row.effects,
                query_attention=row.attention_without[:, key].copy(),
                soft_cap=row.soft_cap,
                sink_logit=row.sink_logit,
                layer=head.layer,
            )
            for (head, query, key), values, queries, keys in zip(
                triples, on_host, records[::2], records[1::2], strict=True
            )
            for row in [rows[head, query]]
        ]

    def prepare(self, triples: Sequence[Triple]) -> None:
        """Works out what these scores need of other layers, for all of their positions together."""
        self.prepare_rows(triples)
        positions = sorted({position for triple in triples for position in triple[1:]})
        for basis in set(self._bases.values()):
            basis.prepare(positions)
        below = 2 * max((triple.head.layer for triple in triples), default=0)
        layers = {layer for basis in self._bases.values() for layer in head_layers(basis, below)}
        self._state.labels.prepare_heads(product(layers, positions))

    def prepare_rows(self, triples: Iterable[Triple]) -> None:
        """Finds these queries' scores, attention and gradients, a layer at a time."""
        wanted = {(head.layer, query) for head, query, _ in triples}
        if len(self._rows) > _MOST_HELD and not wanted <= self._rows.keys():
            self._rows.clear()
        missing = wanted - self._rows.keys()
        found: dict[tuple[int, int], Tensor] = {}
        for layer in sorted({layer for layer, _ in missing}):
            queries = sorted(query for other, query in missing if other == layer)
            scores = self.forward.score_rows(layer, self.forward.positions[queries])
            rows = [scores, self.forward.block(layer).attention.scoring().softmax(scores)]
            if self._gradients is not None:
                rows.append(score_gradients(self.forward, self._gradients, layer, queries, *rows))
            found |= zip([(layer, query) for query in queries], torch.stack(rows).unbind(2), strict=True)
        self._rows |= zip(found, map(exact, fetched(list(found.values()))), strict=True)

    def scores(self, triple: Triple) -> Floats:
        """The query's scores for all keys up to itself."""
        self.prepare_rows([triple])
        return self._rows[triple.head.layer, triple.query][0, triple.head.number, : triple.query + 1].numpy()

    def attention(self, triple: Triple) -> float:
        self.prepare_rows([triple])
        return float(self._rows[triple.head.layer, triple.query][1, triple.head.number, triple.key])

    def size(self, triple: Triple, neurons: int) -> int:
        """About how many terms a matrix of this head and query has, with that many neurons opened."""
        rows, columns = (basis.side_size(triple.head.layer, triple.query) for basis in self._bases.values())
        return (rows + neurons) * (columns + neurons)

    def components(self, side: QKSide, layer: int, position: int) -> Components:
        place = self._bases[side], layer, position
        if place not in self._components:
            if len(self._components) > _MOST_HELD:
                for held in (self._components, self._records, self._tables):
                    held.clear()
            found = self._stream(side, layer, [position])
            self._components[place] = found if self._listed is None else _with_rest(found, self._listed)
        return self._components[place]

    def rival_keys(self, triple: Triple, top: int) -> list[int]:
        """Searches every visible key, without building its matrix."""
        head, query, key = triple
        matrix = self.matrix(triple)
        scale = self.forward.block(head.layer).attention.scale
        queries = self._side(head, "query", query)
        ours = self._identities(self.components("key", head.layer, key))
        at_key = np.column_stack([matrix.values, np.zeros(len(queries))])  # the last is for what it lacks
        visible = self._state.extent.keys(head.layer, query)
        others = sorted(set(visible) - {0, key})
        least = np.zeros(query + 1)
        step = max(1, _SEARCHED_TERMS // (len(queries) * max(len(queries), len(ours))))
        for start in range(0, len(others), step):
            piece = self._stream("key", head.layer, others[start : start + step])
            terms = score_terms(queries, self.frozen(head, "key").project(piece), scale).cpu().numpy()
            column = places_of(self._identities(piece), ours).cpu().numpy()
            np.minimum.at(least, piece.position.cpu().numpy(), inhibitory(terms, at_key[:, column]).min(0))
        keys = np.flatnonzero(least)
        gained = attention_gained(matrix.softmax_row, matrix.soft_cap, keys, -least[keys])
        return keys[np.lexsort((least[keys], -gained))][:top].tolist()

    def similarity(self, triples: Sequence[Triple]) -> Floats:
        found = dict(zip(sorted(triples), self.matrices(sorted(triples)), strict=True))
        return self.cosines({triple: found[triple] for triple in triples})

    def cosines(self, matrices: dict[Triple, TermMatrix]) -> Floats:
        """How alike these matrices of its own are."""
        sides = [
            (self.components("query", head.layer, query), self.components("key", head.layer, key))
            for head, query, key in matrices
        ]
        return term_cosines(sides, [matrix.values for matrix in matrices.values()])

    def frozen(self, head: Head, side: QKSide) -> FrozenSide:
        self._enter(head.layer)
        if (head.number, side) not in self._frozen:
            attention = self.forward.block(head.layer).attention
            at = self.forward.block_pass(head.layer).attention
            shared = next((other.denominator for other in self._frozen.values()), None)
            self._frozen[head.number, side] = FrozenSide(attention, at, head.number, side, shared)
        return self._frozen[head.number, side]

    def _with_bases(self, bases: Sequence[Splitting]) -> "QKTerms":
        if list(bases) == list(self._bases.values()):
            return self
        other = QKTerms(self._state, self._gradients, bases)
        other._rows = self._rows
        return other

    def _enter(self, layer: int) -> None:
        if layer != self._layer:
            self._layer = layer
            for held in (self._frozen, self._sides):
                held.clear()

    def _identities(self, components: Components) -> Int[Tensor, "component"]:
        """As `Component.identity`, in numbers."""
        names = components.names.clone()
        names[:, 3] = names[:, 3].where(
            components.kind != Kind.TOKEN, self.forward.tokens[components.position]
        )
        names[:, 2] = 0
        return node_ids(names)

    def _stream(self, side: QKSide, layer: int, positions: Sequence[int]) -> Components:
        found = self._bases[side].stream(2 * layer, positions)
        return with_distances(found, self.forward.block(layer).attention)

    def _records_of(self, sides: Sequence[Components]) -> list[tuple[Component, ...]]:
        if missing := [side for side in dict.fromkeys(sides) if side not in self._tables]:
            ids = [own.tolist() for own in fetched([side.ids for side in missing])]
            new = {id_: row for row, id_ in enumerate(chain(*ids)) if id_ not in self._records}
            rows = list(new.values())
            names = node_names(torch.cat([side.names for side in missing])[rows])
            activations = torch.cat([side.activation for side in missing])[rows].tolist()
            self._records |= zip(new, self._state.labels.components(names, activations), strict=True)
            for side, own in zip(missing, ids, strict=True):
                self._tables[side] = tuple(map(self._records.__getitem__, own))
        return [self._tables[side] for side in sides]

    def _side(self, head: Head, side: QKSide, position: int) -> Float[Tensor, "component d_head"]:
        """Each component through the frozen norms, the head's projection and the position's rotation."""
        self._enter(head.layer)
        if (head.number, side, position) not in self._sides:
            components = self.components(side, head.layer, position)
            self._sides[head.number, side, position] = self.frozen(head, side).project(components)
        return self._sides[head.number, side, position]

    def _against_all_keys(self, head: Head, query: int) -> list[Tensor]:
        """Each query component's term with each whole key, the values' norms, and any sink's logit."""
        attention = self.forward.block(head.layer).attention
        heads = self.forward.block_pass(head.layer).attention.heads
        seen = head.number, slice(query + 1)
        positions = self.forward.positions[: query + 1]
        keys = self.frozen(head, "key").with_distance(exact(heads.key[seen]), positions, positions >= 0)
        norms = exact(heads.value[seen].norm(dim=1))
        sink = norms[:0] if attention.sink_logits is None else exact(attention.sink_logits[head.number, None])
        return [score_terms(self._side(head, "query", query), keys, attention.scale), norms, sink]

    def _query(self, head: Head, query: int, *found: Floats) -> _Query:
        marginals, value_norms, sink = found
        scores, pattern, *gradients = (
            self._rows[head.layer, query][:, head.number, : query + 1].numpy().copy()
        )
        slopes = next(iter(gradients), None)
        cap, sink_logit = (
            self.forward.transformer.blocks.soft_caps[head.layer],
            next(iter(sink.tolist()), None),
        )
        return _Query(
            scores=scores,
            attention=pattern,
            value_norms=value_norms,
            gradients=slopes,
            effects=None if slopes is None else (marginals * slopes).sum(1),
            attention_without=softmax(scores - marginals, cap, sink_logit),
            soft_cap=cap,
            sink_logit=sink_logit,
        )
