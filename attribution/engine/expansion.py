"""Adding nodes to a graph. Its own edges stay as they are, and only those of the new nodes are computed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.engine.edges import Incoming, into_components, into_outputs, link
from attribution.engine.effects import Effects
from attribution.engine.finding import find_component
from attribution.engine.memory import edge_bytes
from attribution.engine.nodes import component_nodes, keys_of, likenesses, rows_of, settle
from attribution.engine.objective import Objective
from attribution.targets import Reading
from graphs.influence import kept_incoming
from graphs.lookup import Lookup
from graphs.names import READOUTS
from graphs.pruning import reaching
from graphs.tables import Edges, GraphData, Ints, Nodes, shown_features, stacked, taken


class Expansion:
    def __init__(
        self, run: Activations, objective: Objective, effects: Effects, data: GraphData, reading: Reading
    ) -> None:
        self._run, self._objective, self._effects, self._data, self._reading = (
            run,
            objective,
            effects,
            data,
            reading,
        )
        self._keys = keys_of(run, data.nodes)
        self._restored: dict[int, Edges] = {}  # by target: edges between old nodes that pruning had taken

    def of(self, names: Sequence[str], top: int) -> GraphData:
        """With the named nodes, and the `top` strongest inputs of each that it has no edge from."""
        if top < 1 or not names:
            raise ValueError("there is nothing to expand: give a node, and ask for one or more of its inputs")
        run, data = self._run, self._data
        wanted = torch.cat([self._missing(name, top) for name in names])
        wanted = wanted[~torch.isin(wanted, self._keys)]
        tables = [data.nodes]
        for layer in range(run.model.n_layers, -1, -1):
            all_ = run.components(layer)
            tables.append(
                component_nodes(run, self._effects, layer, all_.is_native & torch.isin(all_.keys, wanted))
            )
        nodes = stacked(tables)
        most = len(data.edges) + 2 * len(wanted) * int(np.bincount(nodes.layer).max())
        run.make_room(edge_bytes(run.model, most), f"a graph of up to {most:,} edges", "lower top (--top)")

        edges = stacked([data.edges, *self._restored.values(), *self._new_edges(nodes)])
        self._keep_accounts(nodes, taken(edges, np.arange(len(data.edges), len(edges))))
        features, spellings = run.labeller.extract(shown_features(nodes, data.matrices.values()))
        revision = f"expanded {', '.join(names)} by {len(nodes) - len(data.nodes):,} nodes"
        return replace(
            data,
            provenance=replace(data.provenance, revisions=[*data.provenance.revisions, revision]),
            nodes=nodes,
            edges=edges,
            likenesses=likenesses(run, nodes),
            features=features,
            spellings=spellings | data.spellings,
        )

    def _missing(self, name: str, top: int) -> Int[Tensor, "n"]:
        run, lookup, node = self._run, Lookup(self._data), self._run.extent.node(name)
        row = lookup.row(name) if node.kind in READOUTS else lookup.row_of.get(str(node))
        if row is not None and row < self._data.n_outputs:
            own, column = self._keys[:0], row
            sources = run.components(self._objective.outputs[0].layer - 1)
            pieces = into_outputs(run, sources, self._objective, self._reading)
        else:
            target = find_component(run, node, "it has no inputs")
            if not target.is_target.all():
                raise ValueError(f"{name} has no inputs: choose a feature, an error or one of the outputs")
            places = reaching(run.extent, self._objective.outputs)
            if node.layer >= len(places) or not places[node.layer, node.position]:
                raise ValueError(
                    f"{name} has no path to what this graph explains: trace the prompt with it as the target"
                )
            own, column, sources = target.keys, 0, run.components(node.layer - 1)
            pieces = into_components(run, sources, target, self._reading)
        piece, edges = next(iter(pieces)), self._data.edges
        present = self._keys if row is None else self._keys[edges.source[edges.target == row]]
        sizes = piece.weights()[:, column].abs() * ~torch.isin(sources.keys, present)
        wanted = sources.keys[sizes.topk(min(top, int(sizes.count_nonzero()))).indices]
        if row is not None:
            found, _ = link(
                [piece], sources, torch.isin(sources.keys, wanted[torch.isin(wanted, self._keys)])
            )
            found = taken(found, found.target == column)
            source = rows_of(self._keys, sources.keys)[found.source]
            self._restored[row] = replace(found, source=source, target=np.full_like(source, row))
        return torch.cat([own, wanted])

    def _new_edges(self, nodes: Nodes) -> Iterator[Edges]:
        """From the new nodes into the old ones, and from all nodes into the new ones."""
        run, keys, n_outputs = self._run, keys_of(self._run, nodes), self._data.n_outputs
        old, new = keys[n_outputs : len(self._keys)], keys[len(self._keys) :]

        def linked(
            pieces: Iterable[Incoming], sources: Components, kept: Bool[Tensor, "n"], rows: Ints
        ) -> Edges:
            found, accounts = link(pieces, sources, kept)
            if rows[0] >= len(self._keys):
                settle(nodes, rows, accounts)
            return replace(found, source=rows_of(keys, sources.keys)[found.source], target=rows[found.target])

        for layer in range(run.model.n_layers + 1):
            below = run.components(layer)
            added = below[torch.isin(below.keys, new)]
            every = torch.ones_like(added.kind, dtype=torch.bool)
            if len(added) and layer == self._objective.outputs[0].layer - 1:
                pieces = into_outputs(run, added, self._objective, self._reading)
                yield linked(pieces, added, every, np.arange(n_outputs, dtype=np.int32))
            if layer == run.model.n_layers:
                break
            above = run.components(layer + 1)
            for sources, kept, among in ((added, every, old), (below, torch.isin(below.keys, keys), new)):
                if len(sources) and len(targets := above[above.is_target & torch.isin(above.keys, among)]):
                    pieces = into_components(run, sources, targets, self._reading)
                    yield linked(pieces, sources, kept, rows_of(keys, targets.keys))

    def _keep_accounts(self, nodes: Nodes, new: Edges) -> None:
        """What the old nodes now get by an edge is no longer dropped."""
        found = taken(new, new.target < len(self._keys))
        nodes.dropped[:] -= np.bincount(found.target, found.weight, minlength=len(nodes))
        nodes.dropped_abs[:] = (nodes.dropped_abs - kept_incoming(nodes, found)).clip(0)
