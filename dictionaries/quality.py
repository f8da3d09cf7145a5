"""How well dictionaries reconstruct their sites, on text that they were not trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.corpus import sampling
from dictionaries.corpus.shards import HeldOut
from dictionaries.dictionary import Dictionary, visible
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import Site, residual_sites
from dictionaries.splitting import decompose, split_outputs
from dictionaries.storage.manifest import LayerQuality
from dictionaries.tokens.fitting import TokenFeatures, TokenFit
from dictionaries.tokens.positions import TokenPositions


@dataclass(frozen=True)
class Reconstruction:
    """Of one site. Rows are the positions after the sink, sequence by sequence."""

    site: Site
    value: Float[Tensor, "row d_out"]
    error: Float[Tensor, "row d_out"]
    width: int  # of the site's own dictionary, or 0 if it has token features alone
    row: Int[Tensor, "active"]  # of each active feature
    feature: Int[Tensor, "active"]  # its number, or -1 if it was born in an earlier layer
    tokens: TokenFit | None = None


@dataclass(frozen=True)
class Reconstructor:
    """A model's dictionaries and token features, as they are applied to whole sequences."""

    model: LanguageModel
    dictionaries: Sequence[Dictionary]
    tokens: TokenFeatures | None

    @property
    def sites(self) -> list[Site]:
        """Those whose activations it needs."""
        if self._is_of_stream:
            return residual_sites(self.model.n_layers)
        return [site for dictionary in self.dictionaries for site in dictionary.sites]

    def __call__(self, batch: sampling.Batch) -> Iterator[Reconstruction]:
        return self._of_stream(batch) if self._is_of_stream else self._of_sublayers(batch.activations)

    @property
    def _is_of_stream(self) -> bool:
        return all(dictionary.output.is_residual for dictionary in self.dictionaries)

    def _of_stream(self, batch: sampling.Batch) -> Iterator[Reconstruction]:
        layers = {dictionary.layer: dictionary for dictionary in self.dictionaries}
        stream = [batch.activations[site].flatten(0, 1) for site in self.sites]
        rows = None if self.tokens is None else self.tokens.at(TokenPositions.of(batch.sequences))
        decomposed = decompose(layers, stream, self.model.centred, rows)
        for site, x, parts in zip(self.sites, stream, decomposed, strict=True):
            width = layers[site.block].width if site.block in layers else 0
            if width or parts.tokens:
                own = parts.feature.where(parts.born == site.block, -1)
                yield Reconstruction(site, x, parts.error, width, parts.position, own, parts.tokens)

    def _of_sublayers(self, activations: Mapping[Site, Tensor]) -> Iterator[Reconstruction]:
        for split in split_outputs(self.dictionaries, activations.__getitem__):
            row, feature = split.active.position, split.active.feature
            if split.carried is not None:  # a multi-token feature counts where it fires, at its source
                row, slot = split.carried.activations.flatten(0, 1).nonzero(as_tuple=True)
                feature = split.carried.features.flatten(0, 1)[row, slot]
            site = split.dictionary.output
            value = activations[site].flatten(0, 1)
            yield Reconstruction(site, value, split.error, split.dictionary.width, row, feature)


class Tally:
    """Sums over the batches of one site's reconstructions."""

    def __init__(self, site: Site, width: int, centred: bool) -> None:
        self._site = site
        self._centred = centred
        self._n = 0
        self._total = torch.zeros((), dtype=torch.float64)
        self._squares = 0.0
        self._errors = 0.0
        self._active = 0
        self._fired = torch.zeros(width, dtype=torch.bool)
        self._token_fit_is_of_error: bool | None = None  # None where there are no token features
        self._around_tokens = torch.zeros(2, dtype=torch.float64)  # the squared error before and after them

    def add(self, found: Reconstruction, counted: Bool[Tensor, "row"]) -> None:
        value = visible(self._site, self._centred, found.value[counted].cpu().double())
        error = visible(self._site, self._centred, found.error[counted].cpu().double())
        self._n += len(value)
        self._total = self._total + value.sum(0)
        self._squares += float(value.square().sum())
        self._errors += float(error.square().sum())
        features = found.feature[counted[found.row]].cpu()
        self._active += len(features)
        self._fired[features[features >= 0]] = True
        if found.tokens is not None:
            self._active += int(found.tokens.amounts[counted].count_nonzero())
            self._token_fit_is_of_error = found.tokens.of_error
            self._around_tokens += found.tokens.unexplained[counted].sum(0).cpu()

    @property
    def mean(self) -> Float[Tensor, "d_out"]:
        return self._total / self._n

    def quality(self) -> LayerQuality:
        site = self._site
        if not self._errors < torch.inf:
            raise ValueError(f"the dictionary of {site} gives NaN or infinite values: train it again")
        variance = self._squares / self._n - float(self.mean.square().sum())
        before, after = (self._around_tokens / self._n).tolist()
        if self._token_fit_is_of_error is False:  # they came first, and had all of the variance to explain
            before = variance
        return LayerQuality(
            layer=site.block,
            variance_explained=1 - self._errors / self._n / variance if variance > 0 else 0.0,
            l0=self._active / self._n,
            dead=float((~self._fired).double().mean()) if len(self._fired) else 0.0,
            variance=variance,
            by_token_features=(before - after) / variance if variance > 0 else 0.0,
            sublayer=None if site.is_residual else site.sublayer.kind,
        )


def tally_text(reconstruct: Reconstructor, text: HeldOut) -> dict[Site, Tally]:
    """For each site that is reconstructed, in the model's order."""
    model = reconstruct.model
    recorder = sampling.Recorder(model, reconstruct.sites, text.sequences.shape[1])
    tallies: dict[Site, Tally] = {}
    with progress("Measuring", text.unseen.numel()) as bar:
        for sequences, unseen in text.pieces():
            for found in reconstruct(sampling.read(recorder, sequences)):
                if found.site not in tallies:
                    tallies[found.site] = Tally(found.site, found.width, model.centred)
                tallies[found.site].add(found, unseen.flatten().to(model.device))
            bar.update(unseen.numel())
    return tallies
