"""The records of one prompt's components, with all that their labels are later worded from."""

from collections.abc import Container, Iterable, Sequence
from functools import cache, partial
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.writes import leading_keys
from attribution.features.cards import Features, Labeller
from attribution.features.neurons import Neurons
from attribution.models.model import Model
from graphs.schema.components import Component, Context
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName, Unit
from graphs.wording.labels import Description

_MOSTLY = 0.5  # a head is labelled by one token alone if that key gives this share of what it reads


class Labels:
    """`decomposed` are the layers that are split into features."""

    def __init__(
        self,
        model: Model,
        forward: ForwardPass,
        features: Features,
        neurons: Neurons,
        decomposed: Container[int],
    ) -> None:
        self._model = model
        self._forward = forward
        self._features = Labeller(features)
        self._neurons = neurons
        self._of_neurons: dict[Unit, Description] = {}
        # By layer and position: what `read_by` gives for each head.
        self._reads: dict[tuple[int, int], list[tuple[int, bool]]] = {}
        self._context = Context(
            token_ids=forward.tokens.tolist(),
            spelling=model.spelling,
            # It must not refer to `self`: a cycle would keep the forward pass alive after its trace.
            describe=cache(partial(_description, self._features, self._of_neurons)),
            head_roles=model.head_roles,
            undecomposed={layer for layer in range(model.n_layers + 1) if layer not in decomposed},
        )

    def components(self, nodes: Sequence[NodeName], activations: Sequence[float] = ()) -> list[Component]:
        """Makes the records together, because each batch of neurons takes a pass over the vocabulary."""
        neurons = {(node.kind, node.layer, node.index) for node in nodes if node.kind == Kind.NEURON}
        if missing := sorted(neurons - self._of_neurons.keys()):
            table, spellings = Labeller(self._neurons).extract(missing)
            for row, neuron in enumerate(missing):
                self._of_neurons[neuron] = Description(table, row, spellings.__getitem__)
        return [
            self._context.component(node, activation, *self.read_by(node))
            for node, activation in zip(nodes, activations or [1.0] * len(nodes), strict=True)
        ]

    def read_by(self, node: NodeName) -> tuple[int, bool]:
        """For a whole head at a position: the key that it reads most, and whether it mostly reads others."""
        if node.kind != Kind.HEAD or node.position < 0:
            return -1, False
        if (node.layer, node.position) not in self._reads:
            self.prepare_heads([(node.layer, node.position)])
        return self._reads[node.layer, node.position][node.index]

    def prepare_heads(self, places: Iterable[tuple[int, int]]) -> None:
        """Finds the key that each head reads most, at all these layers and positions together."""
        missing = sorted(set(places) - self._reads.keys())
        found: list[Tensor] = []
        for layer, own in groupby(missing, key=itemgetter(0)):
            pattern = self._forward.pattern_rows(layer, self._forward.positions[[p for _, p in own]])
            keys, shares = leading_keys(self._forward.block_pass(layer).attention, pattern)
            found.append(torch.stack([keys.T, shares.T < _MOSTLY], dim=-1))
        for place, by_head in zip(missing, torch.cat(found).tolist() if found else (), strict=True):
            self._reads[place] = [(key, bool(reads_others)) for key, reads_others in by_head]

    def extract(self, units: set[Unit]) -> tuple[FeatureTable, dict[int, bytes]]:
        """The descriptions that a graph carries of these, and the spellings of the tokens in them."""
        table, spellings = self._features.extract(unit for unit in units if unit[0] != Kind.NEURON)
        if neurons := sorted(unit for unit in units if unit[0] == Kind.NEURON):
            of_neurons, their_spellings = Labeller(self._neurons).extract(neurons)
            spellings |= their_spellings
            table = FeatureTable.joined([table, of_neurons]) if len(table.index) else of_neurons
        return table, spellings


def _description(features: Labeller, of_neurons: dict[Unit, Description], unit: Unit) -> Description | None:
    return of_neurons[unit] if unit[0] == Kind.NEURON else features.describe(unit)
