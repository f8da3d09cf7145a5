"""From what a user asks for to a plan, with the heads and the features that were left to the tool."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.inputs.targets import Direction
from attribution.interventions.steering.counterparts import counterparts
from attribution.interventions.steering.edits import Edit, Span
from attribution.interventions.steering.plan import (
    ComponentEdit,
    HeadEdit,
    SteeringPlan,
    checked,
    checked_component,
    in_heads,
    reach,
)
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from graphs.analysis.loadings import sum_loadings, traced_triples
from graphs.qk.clusters import Ends
from graphs.qk.contrasts import select_terms
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName, Triple
from graphs.schema.sweeps import Side
from graphs.schema.tables import GraphData

Edits = str | Direction | Edit | Sequence[str | Direction | Edit]
Heads = str | Sequence[str]

_CARRYING_SHARE = 0.1  # a head carries edges if it has this share of the first head's importance
_FEATURES_A_LAYER = 2


class Chooser:
    """Makes a steering plan. `ends` names the edges in question, by default all between positions."""

    def __init__(self, state: PromptState, data: GraphData, ends: Ends, follow: bool) -> None:
        self._state = state
        self._data = data
        self._follow = follow
        self._has_edge = ends != Ends()
        self._traced = [] if self._has_edge else traced_triples(data.nodes)[:1]
        table = ends.loadings(data) if self._has_edge else sum_loadings(data.nodes, data.edges)
        self._importance = {
            t: float(table.importance[cell]) for t, cell in table.strongest(table.size, None).items()
        }

    def plan(
        self, edits: Edits, side: Side | None, heads: Heads, freeze_others: bool, generating: bool
    ) -> SteeringPlan:
        state = self._state
        shared = self._named(heads)
        given = listed(edits, "edits", limits.EDITS)
        if odd := [edit for edit in given if not isinstance(edit, str | Direction | Edit)]:
            raise ValueError(
                f"{odd[0]!r:.80} is not an edit: give an Edit, a Direction, or a name such as "
                "'L5:f732@6' or '5.10'"
            )
        if not given:
            raise ValueError("there is no node to steer: give one or more")
        has_pair = "auto" in given or self._traced or (self._has_edge and self._importance)
        pair = self._pair() if has_pair else None
        picked: list[NodeName] = []
        if pair is not None and "auto" in given:
            picked, shared = self._pick(side, shared, pair)
        wanted = [edit if isinstance(edit, Edit) else Edit(edit) for edit in given if edit != "auto"]
        directions = list(dict.fromkeys(edit.node for edit in wanted if isinstance(edit.node, Direction)))
        twin = None
        if any(edit.mode == "twin" for edit in wanted):
            twin = state.with_twin(self._data.provenance.counterfactual).twin_basis
            if twin is None:
                raise ValueError("the graph has no twin to take a value from: trace with a counterfactual")
        found: list[tuple[ComponentEdit | HeadEdit, Heads | None]] = []
        for node in picked:
            span = Span(node.position, node.position + 1)
            found.append((checked_component(state, node, span, Edit(str(node)), side, generating), None))
        found += [(checked(state, edit, side, generating, directions), edit.heads) for edit in wanted]
        pairs = [
            (edit, self._named(heads) if heads else shared)
            for edit, heads in found
            if isinstance(edit, ComponentEdit)
        ]
        outputs = list(dict.fromkeys(edit for edit, _ in found if isinstance(edit, HeadEdit)))

        if self._follow and not any(edit.has_counterparts for edit, _ in pairs):
            raise ValueError(
                "these edits cannot be followed: that needs a feature of a residual, on a side of a head"
            )

        automatic: dict[Side, set[Head]] = defaultdict(set)
        for edit, named in pairs:
            automatic[edit.side].update(self._loading(edit) if named is None else ())
        placed = [(edit, sorted(automatic[edit.side]) if named is None else named) for edit, named in pairs]
        components = list(dict.fromkeys(in_heads(state.basis, edit, chosen) for edit, chosen in placed))
        layers = {} if state.dictionaries is None else state.dictionaries.layers
        for edit, chosen in placed:
            followed = (
                counterparts(state.basis, layers, edit, chosen)
                if self._follow and edit.has_counterparts
                else []
            )
            if edit.side != "residual" and not followed and not in_heads(state.basis, edit, chosen).heads:
                raise self._no_heads(edit, is_automatic=shared is None and not chosen)
            components += [
                new for new in followed if not any(new == old or new.clashes(old) for old in components)
            ]
        components = [edit for edit in components if edit.layers]
        watched = [
            *(shared or ()),
            *(head for _, chosen in placed for head in chosen),
            *(e.head for e in outputs),
        ]
        return SteeringPlan(components, outputs, list(dict.fromkeys(watched)), freeze_others, pair, twin)

    def _named(self, heads: Heads) -> list[Head] | None:
        if isinstance(heads, str):
            if heads == "auto":
                return None
            heads = [] if heads == "none" else heads.split(",")
        return list(dict.fromkeys(map(self._state.extent.head, heads)))

    def _loading(self, edit: ComponentEdit) -> list[Head]:
        """The heads that can read it, and carry the edges in question into or out of its positions."""
        state = self._state
        totals: dict[Head, float] = defaultdict(float)
        layers: Sequence[int] = reach(state.basis, edit.node)
        if edit.side == "residual":
            layers = range(edit.first_carrier, state.model.n_layers)
        elif self._follow and state.dictionaries is not None:
            layers = state.dictionaries.decomposed
        positions = edit.span.among(range(len(state.token_ids)))

        def reads(triple: Triple) -> bool:
            sides = {"query": triple[1:2], "residual": triple[1:]}.get(edit.side, triple[2:])
            return triple.head.layer in layers and (self._has_edge or any(p in positions for p in sides))

        for triple in filter(reads, self._importance):
            totals[triple.head] += self._importance[triple]
        return [*(triple.head for triple in filter(reads, self._traced)), *_carrying(totals)]

    def _no_heads(self, edit: ComponentEdit, is_automatic: bool) -> ValueError:
        layers = reach(self._state.basis, edit.node)
        layer = layers.start
        later = " and later" if len(layers) > 1 else ""
        follow = ", or follow it to other layers (--follow)" if edit.has_counterparts else ""
        if is_automatic:
            return ValueError(
                f"no edge in question has position {edit.span} on the {edit.side} side in layer {layer}"
                f"{later}, so no heads can be chosen for {edit}: name them{follow}"
            )
        return ValueError(
            f"{edit} is read by the heads of layer {layer}{later}, and none of them was chosen: add one, "
            f"such as {Head(layer, 0)}{follow}"
        )

    def _pick(
        self, side: Side | None, heads: list[Head] | None, pair: tuple[int, int]
    ) -> tuple[list[NodeName], list[Head]]:
        """In each layer, the components that do most to turn its heads from the other keys to the key."""
        if side not in ("query", "key"):
            raise ValueError(
                f"nodes are picked by their QK terms, and the side is {side!r}: choose query or key"
            )
        state = self._state
        query, key = pair
        weights = {t.head: importance for t, importance in self._importance.items() if t[1:] == (query, key)}
        traced = [triple.head for triple in self._traced]
        heads = heads or traced or sorted(_carrying(weights))
        terms = QKTerms(state)
        totals = defaultdict[int, dict[NodeName, float]](lambda: defaultdict(float))
        for head in sorted(heads):
            has_rivals = bool(set(state.extent.keys(head.layer, query)) - {0, key})
            matrix = select_terms(state.extent, terms, str(head), query, key, "rest" if has_rivals else None)
            # A writer is at the rivals too. Only the key's is edited, so it must raise the key's own score.
            at_key = terms.matrix(Triple(head, query, key))
            is_bounded = side == "key" and state.basis.is_cumulative
            bounds = zip(at_key.keys, at_key.marginal("key").tolist(), strict=True) if is_bounded else ()
            most = {component.name: value for component, value in bounds}
            for term in matrix.terms(marginal=side, features_only=True):
                component = term.query or term.key
                if component and term.held_by != "rivals" and component.node.kind != Kind.DISTANCE:
                    value = min(term.value, most.get(component.name, term.value))
                    node = component.node
                    name = node.whole if component.is_token_feature else node  # with its classes
                    totals[head.layer][name] += weights.get(head, 1e-9) * value
        ranked = (
            sorted((n for n in layer if layer[n] > 0), key=lambda n: -layer[n]) for layer in totals.values()
        )
        if not (picked := [name for names in ranked for name in names[:_FEATURES_A_LAYER]]):
            raise ValueError(f"nothing draws these heads from position {query} to {key}: name the nodes")
        return picked, heads

    def _pair(self) -> tuple[int, int]:
        """A traced score's positions, or those with most importance: without an edge, into the output."""
        nodes = self._data.nodes
        totals = defaultdict[tuple[int, int], float](float)
        if self._traced:
            return self._traced[0][1:]
        for triple, importance in self._importance.items():
            if self._has_edge or triple.query == nodes.position[0]:
                totals[triple[1:]] += importance
        if not totals:
            raise ValueError(
                "no edge of the graph leads into its output's position: name the nodes, or an edge"
            )
        return max(totals, key=totals.__getitem__)


def _carrying(importance: Mapping[Head, float]) -> list[Head]:
    return [head for head, size in importance.items() if size >= _CARRYING_SHARE * max(importance.values())]
