"""How well dictionaries rebuild text that they were not trained on."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.corpus import sampling
from dictionaries.corpus.held_out import HeldOut
from dictionaries.decomposition import decompose
from dictionaries.language_model import LanguageModel
from dictionaries.layers import Layer, centre
from dictionaries.manifest import LayerQuality
from dictionaries.progress import progress


class Tally:
    """Sums over batches of held-out residuals."""

    def __init__(self, model: LanguageModel, layers: Mapping[int, Layer]) -> None:
        self._model, self._layers = model, layers
        self.n = 0
        self._total = torch.zeros(model.n_layers + 1, model.d_model, dtype=torch.float64)
        self._squares, self._errors, self._active = torch.zeros(3, model.n_layers + 1, dtype=torch.float64)
        self._fired = {layer: torch.zeros(own.width, dtype=torch.bool) for layer, own in layers.items()}

    def add(self, residuals: Float[Tensor, "n layer d_model"]) -> None:
        for chunk in residuals.split(sampling.read_size(1)) if len(residuals) else ():
            self.n += len(chunk)
            stream = chunk.unbind(1)
            for layer, parts in enumerate(decompose(self._layers, stream, self._model.centred), 1):
                if layer in self._layers:
                    x = stream[layer - 1].cpu().double()
                    x = centre(x) if self._model.centred else x
                    self._total[layer] += x.sum(0)
                    self._squares[layer] += x.square().sum()
                    self._errors[layer] += parts.error.square().sum().cpu()
                    self._active[layer] += len(parts.row)
                    self._fired[layer][parts.feature[parts.born == layer].cpu()] = True

    def mean(self, layer: int) -> Float[Tensor, "d_model"]:
        return self._total[layer] / self.n

    def quality(self, layer: int) -> LayerQuality:
        variance = float(self._squares[layer] / self.n - self.mean(layer).square().sum())
        if not self._errors[layer].isfinite():
            raise ValueError(f"the dictionary of layer {layer} gives NaN or infinite values: train it again")
        return LayerQuality(
            layer=layer,
            variance_explained=1 - float(self._errors[layer]) / self.n / variance,
            l0=float(self._active[layer]) / self.n,
            dead=float((~self._fired[layer]).double().mean()),
            variance=variance,
        )


def tally_text(model: LanguageModel, layers: Mapping[int, Layer], text: HeldOut) -> Tally:
    tally = Tally(model, layers)
    with progress("Measuring", text.unseen.numel()) as bar:
        for sequences, unseen in text.pieces():
            tally.add(sampling.read(model, sequences, bar).residuals[unseen.to(model.device)])
    return tally
