"""One prompt as the rim holds it: the engine's pass and bases, with the model, its labels and its budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.differences import Differences
from attribution.engine.bases.residual import ResidualBasis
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
from graphs.schema.kinds import LASTING, WRITES
from graphs.schema.names import Extent, NodeName
from graphs.schema.tables import GraphData


@dataclass(frozen=True, eq=False)
class PromptState:
    model: Model
    dictionaries: Attached | None
    token_ids: list[int]
    extent: Extent
    forward: ForwardPass
    basis: Basis  # of the graph's nodes
    writes: WriteBasis  # with nothing opened: the heads and the MLPs, which any prompt can be read by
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
        writes = WriteBasis(forward, budget.chunk)
        basis: Basis = writes
        if dictionaries is not None and dictionaries.sublayers:
            basis = TranscoderBasis(forward, budget.chunk, dictionaries.sublayers)
        elif dictionaries is not None:
            shared = forward, budget.chunk, dictionaries.layers, LASTING[dictionaries.kind]
            tokens = dictionaries.tokens
            basis = ResidualBasis(*shared) if tokens is None else TokenBasis(*shared, tokens)
        decomposed = () if dictionaries is None else dictionaries.decomposed
        labels = Labels(model, forward, features, neurons, decomposed)
        check_ids(extent := model.extent(len(token_ids)))
        return cls(
            model,
            dictionaries,
            list(token_ids),
            extent,
            forward,
            basis,
            writes,
            labels,
            budget,
            features,
            neurons,
        )

    def with_twin(self, token_ids: Sequence[int]) -> "PromptState":
        """Runs a twin of the same length. With no tokens it is the state as it is."""
        if not token_ids:
            return self
        budget = self.budget.with_twin()
        if not budget.fits(budget.passes):
            self.forward.release()
        twin = self.of(self.model, self.dictionaries, self.features, self.neurons, token_ids, budget)
        return replace(self.beside(twin), twin=twin.beside(self), budget=budget)

    def beside(self, other: "PromptState") -> "PromptState":
        """The state whose components can be matched by name with the other's."""
        return replace(self, basis=self.basis.beside(other.basis))

    @property
    def twin_forward(self) -> ForwardPass | None:
        return None if self.twin is None else self.twin.forward

    @cached_property
    def graph_basis(self) -> Basis | Differences:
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

    def basis_of(self, node: NodeName) -> Basis:
        return self.writes if node.kind in WRITES else self.basis

    def make_room(self, n_bytes: float, what: str, remedy: str) -> None:
        """Lets go of the blocks' passes if that makes room for a result of this size, or else refuses it."""
        self.budget.require(n_bytes, what, remedy)
        if not self.budget.fits(n_bytes + self.budget.passes):
            self.forward.release()

    def make_room_on_host(self, n_bytes: float, what: str, remedy: str) -> None:
        """The same for a result that is copied to the host piece by piece."""
        if self.budget.host is None:
            self.make_room(n_bytes, what, remedy)
        else:
            self.budget.require_of_host(n_bytes, what, remedy)
