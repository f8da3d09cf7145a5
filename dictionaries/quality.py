"""How well dictionaries rebuild text that they were not trained on."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.corpus import sampling
from dictionaries.corpus.shards import HeldOut
from dictionaries.dictionary import Layer, centre
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.splitting import Decomposition, decompose
from dictionaries.storage.manifest import LayerQuality
from dictionaries.tokens.fitting import TokenFeatures
from dictionaries.tokens.positions import TokenPositions


class Tally:
    """Sums over batches of held-out residuals."""

    def __init__(
        self, model: LanguageModel, layers: Mapping[int, Layer], tokens: TokenFeatures | None
    ) -> None:
        self._model = model
        self._layers = layers
        self._tokens = tokens
        self.n = 0
        self._total = torch.zeros(model.n_layers + 1, model.d_model, dtype=torch.float64)
        self._squares, self._errors, self._active = torch.zeros(3, model.n_layers + 1, dtype=torch.float64)
        self._around_tokens = torch.zeros(model.n_layers + 1, 2, dtype=torch.float64)
        self._fired = {layer: torch.zeros(born.width, dtype=torch.bool) for layer, born in layers.items()}

    def add(self, residuals: Float[Tensor, "n layer d_model"], places: TokenPositions) -> None:
        for start in range(0, len(residuals), size := sampling.read_size(1)):
            stream = residuals[start : start + size].unbind(1)
            self.n += len(stream[0])
            rows = None if self._tokens is None else self._tokens.at(places[start : start + size])
            for layer, parts in enumerate(decompose(self._layers, stream, self._model.centred, rows), 1):
                if layer in self._layers or parts.tokens:
                    self._add_layer(layer, stream[layer - 1], parts)

    def _add_layer(self, layer: int, x: Float[Tensor, "n d_model"], parts: Decomposition) -> None:
        x = centre(x.cpu().double()) if self._model.centred else x.cpu().double()
        self._total[layer] += x.sum(0)
        self._squares[layer] += x.square().sum()
        self._errors[layer] += parts.error.square().sum().cpu()
        self._active[layer] += len(parts.row)
        if layer in self._layers:
            self._fired[layer][parts.feature[parts.born == layer].cpu()] = True
        if parts.tokens:
            self._active[layer] += int(parts.tokens.amounts.count_nonzero())
            self._around_tokens[layer] += parts.tokens.unexplained.sum(0).cpu()

    def mean(self, layer: int) -> Float[Tensor, "d_model"]:
        return self._total[layer] / self.n

    def quality(self, layer: int) -> LayerQuality:
        variance = float(self._squares[layer] / self.n - self.mean(layer).square().sum())
        if not self._errors[layer].isfinite():
            raise ValueError(f"the dictionary of layer {layer} gives NaN or infinite values: train it again")
        before, after = (self._around_tokens[layer] / self.n).tolist()
        if self._tokens is not None and (self._tokens.first or layer not in self._layers):
            before = variance
        return LayerQuality(
            layer=layer,
            variance_explained=1 - float(self._errors[layer]) / self.n / variance,
            l0=float(self._active[layer]) / self.n,
            dead=float((~self._fired[layer]).double().mean()) if layer in self._layers else 0.0,
            variance=variance,
            by_token_features=(before - after) / variance,
        )


def tally_text(
    model: LanguageModel, layers: Mapping[int, Layer], tokens: TokenFeatures | None, text: HeldOut
) -> Tally:
    tally = Tally(model, layers, tokens)
    with progress("Measuring", text.unseen.numel()) as bar:
        for sequences, unseen in text.pieces():
            residuals = sampling.read(model, sequences, bar).residuals[unseen.to(model.device)]
            tally.add(residuals, TokenPositions.of(sequences)[unseen.flatten()])
    return tally
