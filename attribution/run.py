"""One prompt's forward pass, open to inspection without a graph."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.edges import IntoComponents
from attribution.engine.frozen import FrozenBlock
from attribution.engine.qk import QKTerms
from graphs import TermMatrix
from graphs.terms import Versus, select_terms


@dataclass(frozen=True, eq=False)
class LayerEdges:
    """Every edge through one block, unpruned."""

    sources: list[str]  # all components of the block's input
    targets: list[str]  # the features and errors of its output
    weights: Float[Tensor, "source target"]


class Run:
    """Get one from `Tracer.run`. It answers any number of questions from one pass of the model."""

    def __init__(self, activations: Activations) -> None:
        self._run = activations
        self._terms = QKTerms(activations)

    @property
    def token_ids(self) -> list[int]:
        return list(self._run.token_ids)

    @torch.no_grad()
    def components(self, layer: int) -> dict[str, Float[Tensor, "d_model"]]:
        """The vectors of a layer by name. Those at one position add up to its residual."""
        self._check(layer, self._run.model.n_layers, "residual layers")
        components = self._run.components(layer)
        return dict(zip(map(str, components.names()), components.vectors(), strict=True))

    @torch.inference_mode(False)
    @torch.no_grad()
    def edges(self, layer: int) -> LayerEdges:
        """The weights of all edges from `layer` to `layer + 1`, as one matrix."""
        run = self._run
        self._check(layer, run.model.n_layers - 1, "blocks")
        sources, above = run.components(layer), run.components(layer + 1)
        targets = above[above.is_target]
        block = FrozenBlock(run.model.transformer.blocks[layer], run.passes[layer])
        weights = IntoComponents(run, block, targets, "decoder").weights(sources)
        return LayerEdges(list(map(str, sources.names())), list(map(str, targets.names())), weights)

    @torch.no_grad()
    def qk(self, head: str, query: int, key: int, *, versus: Versus = None) -> TermMatrix:
        """The QK terms of any head and positions, or with `versus` their contrast with other keys'."""
        return select_terms(self._run.extent, self._terms.matrix, head, query, key, versus)

    def _check(self, layer: int, last: int, what: str) -> None:
        if not 0 <= layer <= last:
            raise ValueError(f"layer {layer} does not exist: {self._run.model.name} has {what} 0-{last}")
