"""One prompt's forward pass, and its residuals as components."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, dictionary_components, embedding_components
from attribution.engine.memory import Budget
from attribution.features import Features, Labeller
from attribution.models.attention import Tile, tiles
from attribution.models.forward import BlockPass, each_block, run_block
from attribution.models.model import Model
from dictionaries.collection import Attached


class Activations:
    def __init__(
        self,
        model: Model,
        dictionaries: Attached,
        features: Features,
        token_ids: Sequence[int],
        budget: Budget,
    ) -> None:
        self.model, self.dictionaries, self.token_ids = model, dictionaries, list(token_ids)
        self.extent, self.budget = model.extent(len(token_ids)), budget
        self.positions = torch.arange(len(token_ids), device=model.device)
        self.tokens = torch.tensor(token_ids, device=model.device)
        self.labeller = Labeller(features)
        self._components: list[Components] = []
        self._probabilities: dict[int, Tensor] = {}
        self._passes: dict[int, BlockPass] = {}
        keeps_passes = budget.fits(budget.passes)
        # x_0..x_L as the model has them: not centred.
        self.stream = [model.transformer.embed(self.tokens, self.positions)]
        for layer, done in enumerate(each_block(model.transformer, self.stream[0])):
            self.stream.append(done.output)
            if keeps_passes:
                self._passes[layer] = done
        self._decomposed = dictionaries.decompose([x[1:] for x in self.stream[1:]])
        if not self.stream[-1].isfinite().all():
            raise ValueError("the model gives NaN or infinite values on this prompt: check its weights")

    def block_pass(self, layer: int) -> BlockPass:
        if layer not in self._passes:
            self._passes.clear()
            self._passes[layer] = run_block(self.model.transformer.blocks[layer], self.stream[layer])
        return self._passes[layer]

    def make_room(self, n_bytes: float, what: str, remedy: str) -> None:
        """Let go of the blocks' passes if that makes room for a result of this size, or else refuse it."""
        self.budget.require(n_bytes, what, remedy)
        if not self.budget.fits(n_bytes + self.budget.passes):
            self._passes.clear()

    def probabilities(self, position: int) -> Float[Tensor, "vocabulary"]:
        """Of the token after `position`."""
        if position not in self._probabilities:
            self._probabilities[position] = self.model.logits(self.stream[-1][position]).softmax(-1)
        return self._probabilities[position]

    def tiles_with(self, layer: int, queries: Int[Tensor, "n"]) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Each tile that has some of these queries, with their places in `queries` and in the tile."""
        for tile in tiles(self.model.transformer.blocks[layer].attention, self.block_pass(layer).heads):
            own = ((queries >= tile.queries.start) & (queries < tile.queries.stop)).nonzero()[:, 0]
            if len(own):
                yield tile, own, queries[own] - tile.queries.start

    def pattern_rows(self, layer: int, queries: Int[Tensor, "n"]) -> Float[Tensor, "head n key"]:
        rows = self.stream[0].new_zeros(self.model.n_heads, len(queries), len(self.token_ids))
        for tile, own, places in self.tiles_with(layer, queries):
            rows[:, own, tile.keys] = tile.pattern()[:, places]
        return rows

    def score_rows(self, layer: int, queries: Int[Tensor, "n"]) -> Float[Tensor, "head n key"]:
        """Before any soft cap. A whole tile's product rounds as the pass did; one row's would not."""
        rows = self.stream[0].new_full((self.model.n_heads, len(queries), len(self.token_ids)), -torch.inf)
        for tile, own, places in self.tiles_with(layer, queries):
            rows[:, own, tile.keys] = tile.masked(tile.scores())[:, places]
        return rows

    def residual(self, layer: int) -> Float[Tensor, "position d_model"]:
        """x_layer, centred if the model cannot see its mean."""
        return self.model.transformer.final_norm.centre(self.stream[layer])

    def components(self, layer: int) -> Components:
        """Layers are decomposed in order, as far as they are asked for."""
        while len(self._components) <= layer:
            self._components.append(self._decompose(len(self._components)))
        return self._components[layer]

    def _decompose(self, layer: int) -> Components:
        transformer = self.model.transformer
        centre, learned = transformer.final_norm.centre, transformer.position_embedding
        if layer > 0:
            return dictionary_components(layer, centre(self.stream[layer][0]), next(self._decomposed))
        position = None if learned is None else centre(learned[self.positions])
        return embedding_components(centre(transformer.embedding(self.tokens)), position)
