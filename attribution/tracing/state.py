"""One prompt as the rim holds it: the engine's pass and bases, with the model, its labels and its budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.bases.tokens import TokenBasis
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import names_of
from attribution.engine.forward import ForwardPass
from attribution.features import Features
from attribution.models.model import Model
from attribution.neurons import Neurons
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

    @classmethod
    def of(
        cls,
        model: Model,
        dictionaries: Attached | None,
        features: Features,
        neurons: Neurons,
        token_ids: Sequence[int],
        budget: Budget,
    ) -> "PromptState":
        """Runs the prompt."""
        forward = ForwardPass(model.transformer, token_ids, keep_blocks=budget.fits(budget.passes))
        if not forward.residuals[-1].isfinite().all():
            raise ValueError("the model gives NaN or infinite values on this prompt: check its weights")
        writes = WriteBasis(forward, budget.chunk)
        basis: Basis = writes
        if dictionaries is not None:
            shared = forward, budget.chunk, dictionaries.layers, LASTING[dictionaries.kind]
            tokens = dictionaries.tokens
            basis = ResidualBasis(*shared) if tokens is None else TokenBasis(*shared, tokens)
        decomposed = () if dictionaries is None else dictionaries.decomposed
        labels = Labels(model, forward, features, neurons, decomposed)
        extent = model.extent(len(token_ids))
        return cls(model, dictionaries, list(token_ids), extent, forward, basis, writes, labels, budget)

    def with_basis(self, basis: Basis) -> "PromptState":
        return replace(self, basis=basis)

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
