"""One prompt's forward pass, and its residuals as components."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.components import Components, dictionary_components, embedding_components
from attribution.features import Features, Labeller
from attribution.models.forward import each_block, masked_scores
from attribution.models.model import Model
from dictionaries.collection import Attached
from graphs.names import Extent, Head


class Activations:
    """With `differentiable`, the pass keeps autograd's record for one backward pass."""

    def __init__(
        self,
        model: Model,
        dictionaries: Attached,
        features: Features,
        token_ids: Sequence[int],
        differentiable: bool = False,
    ) -> None:
        self.model, self.dictionaries, self.token_ids = model, dictionaries, list(token_ids)
        self.extent = Extent(model.name, model.n_layers, model.n_heads, len(token_ids))
        self.positions = torch.arange(len(token_ids), device=model.device)
        self.rotate = model.transformer.rotation(len(token_ids))
        self._tokens = torch.tensor(token_ids, device=model.device)
        self.labeller = Labeller(features)
        self._components: list[Components] = []
        with torch.set_grad_enabled(differentiable):
            embedded = model.transformer.embed(self._tokens, self.positions).requires_grad_(differentiable)
            self.passes = list(each_block(model.transformer, embedded))
        # x_0..x_L as the model has them: not centred.
        self.stream: list[Float[Tensor, "position d_model"]] = [embedded, *(p.output for p in self.passes)]
        self._decomposed = dictionaries.decompose([x.detach()[1:] for x in self.stream[1:]])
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
        """Layers are decomposed in order, as far as they are asked for."""
        while len(self._components) <= layer:
            self._components.append(self._decompose(len(self._components)))
        return self._components[layer]

    def _decompose(self, layer: int) -> Components:
        if layer > 0:
            return dictionary_components(layer, self.residual(layer)[0], next(self._decomposed))
        transformer = self.model.transformer
        centre, learned = transformer.final_norm.centre, transformer.position_embedding
        position = None if learned is None else centre(learned[self.positions])
        return embedding_components(centre(transformer.token_embedding[self._tokens]), position)
