"""How well dictionaries reconstruct their sites on held-out text, and how much of the loss that recovers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.attached import Attached
from dictionaries.corpus import sampling
from dictionaries.corpus.sampling import seeded
from dictionaries.corpus.shards import HeldOut, check_enough, hold_out, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.dictionary import Dictionary, sink_sized, visible
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import Site, SublayerKind, residual_sites
from dictionaries.splitting import decompose, split_outputs
from dictionaries.storage.folder import read_text
from dictionaries.storage.manifest import LayerQuality
from dictionaries.tokens.fitting import TokenFeatures, TokenFit
from dictionaries.tokens.positions import TokenPositions

_TOKENS = 25_000
_LOGIT_ROWS = 128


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
        if not self._is_of_stream:
            for split in split_outputs(self.dictionaries, batch.activations.__getitem__):
                value = batch.activations[site := split.dictionary.output].flatten(0, 1)
                yield Reconstruction(site, value, split.error, split.dictionary.width, *split.fired)
            return
        layers = {dictionary.layer: dictionary for dictionary in self.dictionaries}
        stream = [batch.activations[site].flatten(0, 1) for site in self.sites]
        rows = None if self.tokens is None else self.tokens.at(TokenPositions.of(batch.sequences))
        decomposed = decompose(layers, stream, self.model.centred, rows)
        for site, x, parts in zip(self.sites, stream, decomposed, strict=True):
            width = layers[site.block].width if site.block in layers else 0
            if width or parts.tokens:
                own = parts.feature.where(parts.born == site.block, -1)
                yield Reconstruction(site, x, parts.error, width, parts.position, own, parts.tokens)

    @property
    def _is_of_stream(self) -> bool:
        return all(dictionary.output.is_residual for dictionary in self.dictionaries)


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

    def add(self, found: Reconstruction, unseen: Bool[Tensor, "row"], sinks: Bool[Tensor, "row"]) -> None:
        """A few `sinks` would be most of the variance, so only the features that fire there are counted."""
        counted = unseen & ~sinks
        value = visible(self._site, self._centred, found.value[counted].cpu().double())
        error = visible(self._site, self._centred, found.error[counted].cpu().double())
        self._n += len(value)
        self._total = self._total + value.sum(0)
        self._squares += float(value.square().sum())
        self._errors += float(error.square().sum())
        features = found.feature[unseen[found.row]].cpu()
        self._active += int(counted[found.row].sum())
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
    stream = residual_sites(model.n_layers)
    sites = list(dict.fromkeys([*reconstruct.sites, *stream]))
    recorder = sampling.Recorder(model, sites, text.sequences.shape[1])
    tallies: dict[Site, Tally] = {}
    with progress("Measuring", text.unseen.numel()) as bar:
        for sequences, unseen in text.pieces():
            batch = sampling.read(recorder, sequences)
            sinks = sink_sized(batch.activations[site] for site in stream).flatten()
            for found in reconstruct(batch):
                if found.site not in tallies:
                    tallies[found.site] = Tally(found.site, found.width, model.centred)
                tallies[found.site].add(found, unseen.flatten().to(model.device), sinks)
            bar.update(unseen.numel())
    return tallies


@dataclass(frozen=True)
class LayerEvaluation:
    layer: int
    variance_explained: float  # about the mean, without position 0 or any as long as a sink
    l0: float  # active features a position
    dead: float  # the share of the features born here that never fired on this text
    loss: float  # the next-token loss in nats, with this layer's reconstruction spliced in
    ablated_loss: float  # the same with the layer's mean residual
    loss_recovered: float  # (ablated_loss - loss) / (ablated_loss - clean_loss)
    by_token_features: float = 0.0  # the part of `variance_explained` that token features give
    sublayer: SublayerKind | None = None  # whose output is replaced, if that is not the residual stream


@dataclass(frozen=True)
class Evaluation:
    text: str  # what was measured on
    tokens: int
    loss_tokens: int  # the first of those, on which the losses were measured
    clean_loss: float
    layers: list[LayerEvaluation]  # those that have a dictionary, or with token features all


def _text(attached: Attached, sources: Sources, tokens: int | None) -> tuple[HeldOut, str]:
    """The text to measure on, and a few words for it."""
    model, manifest, length = attached.model, attached.manifest, attached.length
    attached.features.check_owner()
    held_out, openings = (None, None) if manifest is None else read_text(Path(attached.source))
    if held_out is not None and not sources.names:
        return held_out if tokens is None else held_out.first(tokens), "the text held out in training"
    n = n_sequences(tokens or _TOKENS, length)
    if sources.names:
        return _new_text(sources, model, n, length, openings)
    sampling.check_sampled(tokens or _TOKENS)
    recorder = sampling.Recorder(model, residual_sites(model.n_layers), length)
    generator = seeded(0, "evaluation")
    with progress("Sampling", n * (length - 1)) as bar:
        spans = split_evenly(range(n), recorder.batch_size(length))
        samples = [sampling.sample(recorder, len(span), generator, bar).sequences for span in spans]
    return hold_out(torch.cat(samples), []), "the model's own samples"


def _new_text(
    sources: Sources, model: LanguageModel, n: int, length: int, openings: Int[Tensor, "trained start"] | None
) -> tuple[HeldOut, str]:
    """The first `n` sequences that do not open as one that was trained on does."""
    name, found, n_trained = ", ".join(sources.names), [], 0
    starts = set() if openings is None else set(map(tuple, openings.tolist()))
    for row in sources.sequences(model, length):
        if openings is not None and tuple(row[: openings.shape[1]]) in starts:
            n_trained += 1
            continue
        found.append(row)
        if len(found) == n:
            break
    if n_trained and not found:
        raise ValueError(f"all of {name} was trained on, which would flatter the figures: give other text")
    check_enough(sources, len(found), 1, length)
    if n_trained:
        name += f", less {n_trained:,} passages that were trained on"
    return hold_out(torch.tensor(found), []), name


@torch.no_grad()
def evaluate(attached: Attached, sources: Sources, tokens: int | None, loss_tokens: int) -> Evaluation:
    """One layer or sublayer is replaced at a time. Position 0 has no dictionary, and keeps its own value."""
    if (fewest := loss_tokens if tokens is None else min(tokens, loss_tokens)) < 1:
        raise ValueError(f"{fewest} tokens cannot be measured on: ask for some hundreds or more")
    text, name = _text(attached, sources, tokens)
    spliced = text.first(loss_tokens)
    if not spliced.unseen[:, :-1].any():
        raise ValueError(f"the first {loss_tokens} held-out tokens were all trained on too: ask for more")
    reconstruct = Reconstructor(attached.model, attached.members, attached.tokens)
    tallies = tally_text(reconstruct, text)
    clean, losses = _spliced_losses(reconstruct, tallies, spliced)
    n = int(spliced.unseen[:, :-1].sum())
    rows = []
    for tally, (rebuilt, ablated) in zip(tallies.values(), losses.tolist(), strict=True):
        quality = {key: value for key, value in vars(tally.quality()).items() if key != "variance"}
        recovered = (ablated - rebuilt) / (ablated - clean) if ablated != clean else 1.0
        row = LayerEvaluation(**quality, loss=rebuilt / n, ablated_loss=ablated / n, loss_recovered=recovered)
        rows.append(row)
    return Evaluation(name, int(text.unseen.sum()), n, clean / n, rows)


def _spliced_losses(
    reconstruct: Reconstructor, tallies: Mapping[Site, Tally], text: HeldOut
) -> tuple[float, Float[Tensor, "site 2"]]:
    """The model's summed loss, and for each site the same with its reconstruction and with its mean."""
    model = reconstruct.model
    last = Site.residual(model.n_layers)
    sites = [*reconstruct.sites, *(Site.residual(site.block) for site in tallies), last]
    clean = 0.0
    losses = torch.zeros(len(tallies), 2, dtype=torch.float64)
    with progress("Splicing", text.unseen.numel() * len(tallies)) as bar:
        for sequences, unseen in text.pieces():
            tokens = sequences.to(model.device)
            loss = partial(_summed_loss, model, sequences=tokens, counted=unseen[:, :-1].to(model.device))
            values = model.reader(tokens.shape[1], sites)(tokens)
            clean += loss(values[last])
            batch = sampling.Batch(sequences, {site: value[:, 1:] for site, value in values.items()})
            for totals, found in zip(losses, reconstruct(batch), strict=True):
                real = batch.activations[found.site]
                x = values[Site.residual(found.site.block)]
                mean = tallies[found.site].mean.to(real.dtype).to(real.device)
                for i, value in enumerate([real - found.error.view_as(real), mean.expand_as(real)]):
                    totals[i] += loss(model.run_with(found.site, value, x))
                bar.update(unseen.numel())
    return clean, losses


def _summed_loss(
    model: LanguageModel,
    last: Float[Tensor, "batch length d_model"],
    sequences: Int[Tensor, "batch length"],
    counted: Bool[Tensor, "batch length-2"],
) -> float:
    """Over the predictions made after position 0."""
    rows, answers = last[:, 1:-1][counted].split(_LOGIT_ROWS), sequences[:, 2:][counted].split(_LOGIT_ROWS)
    return sum(
        float(torch.nn.functional.cross_entropy(model.logits(x), answer, reduction="sum"))
        for x, answer in zip(rows, answers, strict=True)
    )
