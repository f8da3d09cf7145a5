"""One prompt as the rim holds it: the engine's pass and bases, with the model, its labels and its budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from attribution.engine.bases.basis import Basis, Splitting
from attribution.engine.bases.differences import Differences, GraphBasis
from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.bases.sources import SourceBasis
from attribution.engine.bases.tokens import TokenBasis
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import check_ids, names_of
from attribution.engine.forward import ForwardPass
from attribution.features.cards import Features
from attribution.features.neurons import Neurons
from attribution.models.model import Model
from attribution.tracing.labels import Labels
from attribution.tracing.memory import Budget
from dictionaries.attached import Attached
from graphs.schema.kinds import LASTING
from graphs.schema.names import Extent, NodeName
from graphs.schema.tables import GraphData


def basis_for(forward: ForwardPass, dictionaries: Attached | None, chunk_bytes: int) -> Basis:
    if dictionaries is None:
        return WriteBasis(forward, chunk_bytes)
    if dictionaries.sublayers:
        return TranscoderBasis(forward, chunk_bytes, dictionaries.sublayers)
    shared = forward, chunk_bytes, dictionaries.layers, LASTING[dictionaries.kind]
    return ResidualBasis(*shared) if dictionaries.tokens is None else TokenBasis(*shared, dictionaries.tokens)


@dataclass(frozen=True, eq=False)
class PromptState:
    """A function that leads a whole job takes this. Those that it calls take the parts that they use."""

    model: Model
    dictionaries: Attached | None
    token_ids: list[int]
    extent: Extent
    forward: ForwardPass
    basis: Basis  # of the graph's nodes
    bases: Mapping[str, Basis]  # that one and the writes, by name, with nothing opened
    labels: Labels
    budget: Budget
    features: Features
    neurons: Neurons
    twin: "PromptState | None" = None  # a counterfactual prompt, with the same parts opened

    @classmethod
    def of(
        cls,
        model: Model,
        dictionaries: Attached | None,
        features: Features,
        neurons: Neurons,
        token_ids: Sequence[int],
        budget: Budget,
        streams: Sequence[Tensor] = (),
    ) -> "PromptState":
        """Runs the prompt, unless its residuals are given as `streams`."""
        keeps = budget.fits(budget.passes)
        forward = ForwardPass(model.transformer, token_ids, keep_blocks=keeps, streams=streams)
        if not forward.residuals[-1].isfinite().all():
            raise ValueError("the model gives NaN or infinite values on this prompt: check its weights")
        basis = basis_for(forward, dictionaries, budget.chunk)
        bases = {"writes": WriteBasis(forward, budget.chunk), basis.name: basis}
        budget = replace(budget, release=forward.release)
        decomposed = () if dictionaries is None else dictionaries.decomposed
        labels = Labels(model, forward, features, neurons, decomposed)
        check_ids(extent := model.extent(token_ids))
        return cls(
            model,
            dictionaries,
            list(token_ids),
            extent,
            forward,
            basis,
            bases,
            labels,
            budget,
            features,
            neurons,
        )

    def of_tokens(self, token_ids: Sequence[int], budget: Budget) -> "PromptState":
        """Another prompt, on the same model and dictionaries."""
        return self.of(self.model, self.dictionaries, self.features, self.neurons, token_ids, budget)

    def with_twin(self, token_ids: Sequence[int]) -> "PromptState":
        """Runs a twin of the same length. With no tokens it is the state as it is."""
        if not token_ids:
            return self
        budget = self.budget.with_twin()
        if not budget.fits(budget.passes):
            self.forward.release()
        twin = self.of_tokens(token_ids, budget)
        return replace(self.beside(twin), twin=twin.beside(self), budget=budget)

    def beside(self, other: "PromptState") -> "PromptState":
        """The state whose components can be matched by name with the other's."""
        basis = self.basis.beside(other.basis)
        return replace(self, basis=basis, bases={**self.bases, basis.name: basis})

    @cached_property
    def splittings(self) -> Mapping[str, Splitting]:
        """All that QK terms can be in, by name."""
        return {**self.bases, "sources": SourceBasis(self.forward, self.budget.chunk)}

    @property
    def twin_basis(self) -> Basis | None:
        return None if self.twin is None else self.twin.basis

    @property
    def twin_forward(self) -> ForwardPass | None:
        return None if self.twin is None else self.twin.forward

    @cached_property
    def graph_basis(self) -> GraphBasis:
        """What a graph's nodes and edges are made of: the prompt's components, less any twin's."""
        return self.basis if self.twin is None else Differences(self.basis, self.twin.basis)

    def with_basis(self, basis: Basis) -> "PromptState":
        if basis is self.basis:
            return self
        twin = self.twin and self.twin.with_basis(self.twin.basis.opening(basis.opened))
        return replace(self, basis=basis, twin=twin)

    def opening(self, nodes: Sequence[NodeName]) -> "PromptState":
        """The state in which any keys and neurons among these nodes are components."""
        return self.with_basis(self.basis.opening(names_of(nodes, self.model.device)))

    def as_in(self, data: GraphData) -> "PromptState":
        """The state whose components are those that a graph was made of."""
        if (data.opened[:, 3] >= max(self.model.n_neurons, self.model.n_heads)).any():
            raise ValueError("the graph has neurons that the model lacks: trace the prompt again")
        opened = torch.from_numpy(data.opened).to(self.model.device, torch.long)
        return self.with_basis(self.basis.opening(opened))
