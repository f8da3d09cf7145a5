"""One prompt's forward pass, and its residuals as components."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.components import Components, dictionary_components, embedding_components
from attribution.models.forward import masked_scores, run_blocks
from attribution.models.model import Model
from dictionaries import Dictionaries
from graphs.names import Extent, Head


class Activations:
    """With `differentiable`, the pass keeps autograd's record for one backward pass."""

    def __init__(
        self, model: Model, dictionaries: Dictionaries, token_ids: Sequence[int], differentiable: bool = False
    ) -> None:
        self.model, self.dictionaries, self.token_ids = model, dictionaries, list(token_ids)
        self.extent = Extent(model.name, model.n_layers, model.n_heads, len(token_ids))
        self.positions = torch.arange(len(token_ids), device=model.device)
        self.rotate = model.transformer.rotation(len(token_ids))
        self._tokens = torch.tensor(token_ids, device=model.device)
        self._components: dict[int, Components] = {}
        with torch.set_grad_enabled(differentiable):
            embedded = model.transformer.embed(self._tokens, self.positions).requires_grad_(differentiable)
            self.passes = run_blocks(model.transformer, embedded)
        # x_0..x_L as the model has them: not centred.
        self.stream: list[Float[Tensor, "position d_model"]] = [embedded, *(p.output for p in self.passes)]
        if not self.stream[-1].isfinite().all():
            raise ValueError("the model gives NaN or infinite values on this prompt: check its weights")

    @cached_property
    def logits(self) -> Float[Tensor, "vocabulary"]:
        """Of the next token."""
        return self.model.logits(self.stream[-1][-1].detach())

    @cached_property
    def probabilities(self) -> Float[Tensor, "vocabulary"]:
        return self.logits.softmax(-1)

    def scores(self, head: Head) -> Float[Tensor, "query key"]:
        """One head's pre-softmax scores. The whole product rounds as the pass did; one row would not."""
        block, inputs = self.model.transformer.blocks[head.layer], self.passes[head.layer].heads
        return masked_scores(block, inputs.query[head.number], inputs.key[head.number]).detach()

    def residual(self, layer: int) -> Float[Tensor, "position d_model"]:
        """x_layer, centred if the model cannot see its mean."""
        return self.model.transformer.final_norm.centre(self.stream[layer].detach())

    def components(self, layer: int) -> Components:
        if layer not in self._components:
            self._components[layer] = self._decompose(layer)
        return self._components[layer]

    def _decompose(self, layer: int) -> Components:
        if layer > 0:
            x = self.residual(layer)
            return dictionary_components(layer, x[0], self.dictionaries.decompose(layer, x[1:]))
        transformer = self.model.transformer
        centre, learned = transformer.final_norm.centre, transformer.position_embedding
        position = None if learned is None else centre(learned[self.positions])
        return embedding_components(centre(transformer.token_embedding[self._tokens]), position)
