"""How well dictionaries rebuild held-out text, and how much of the model's loss that recovers."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.attached import Attached
from dictionaries.corpus import sampling
from dictionaries.corpus.sampling import seeded
from dictionaries.corpus.shards import HeldOut, check_enough, hold_out, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.quality import tally_text
from dictionaries.sites import SublayerKind
from dictionaries.storage.folder import read_text
from dictionaries.storage.manifest import LayerQuality
from dictionaries.sublayer_quality import split_sequences, tally_sublayers
from dictionaries.tokens.positions import TokenPositions

_TOKENS = 25_000
_LOGIT_ROWS = 128

# From sequences and their residuals, for each dictionary: x_L with its reconstruction, and with its mean.
Splice = Callable[[Tensor, Sequence[Tensor]], Iterator[list[Tensor]]]


@dataclass(frozen=True)
class LayerEvaluation:
    layer: int
    variance_explained: float  # about the mean, without position 0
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
        found, name = list(islice(sources.sequences(model, length), n)), ", ".join(sources.names)
        check_enough(sources, len(found), 1, length)
        starts = set() if openings is None else set(map(tuple, openings.tolist()))
        if openings is not None and any(tuple(row[: openings.shape[1]]) in starts for row in found):
            warnings.warn(f"{name} has passages that were trained on, so these figures flatter", stacklevel=2)
        return hold_out(torch.tensor(found), []), name
    sampling.check_sampled(tokens or _TOKENS)
    generator = seeded(0, "evaluation")
    with progress("Sampling", n * (length - 1)) as bar:
        spans = split_evenly(range(n), sampling.batch_size(model, length))
        samples = [sampling.sample(model, len(span), length, generator, bar).sequences for span in spans]
    return hold_out(torch.cat(samples), []), "the model's own samples"


@torch.no_grad()
def evaluate(attached: Attached, sources: Sources, tokens: int | None, loss_tokens: int) -> Evaluation:
    """One layer or sublayer is replaced at a time. Position 0 has no dictionary, and keeps its own value."""
    if (fewest := loss_tokens if tokens is None else min(tokens, loss_tokens)) < 1:
        raise ValueError(f"{fewest} tokens cannot be measured on: ask for some hundreds or more")
    text, name = _text(attached, sources, tokens)
    spliced = text.first(loss_tokens)
    if not spliced.unseen[:, :-1].any():
        raise ValueError(f"the first {loss_tokens} held-out tokens were all trained on too: ask for more")
    model = attached.model
    qualities, splice = (_of_sublayers if attached.coders else _of_layers)(attached, text)
    clean = 0.0
    losses = torch.zeros(len(qualities), 2, dtype=torch.float64)
    with progress("Splicing", spliced.unseen.numel() * len(qualities)) as bar:
        for sequences, unseen in spliced.pieces():
            sequences = sequences.to(model.device)
            loss = partial(_summed_loss, model, sequences=sequences, counted=unseen[:, :-1].to(model.device))
            stream = model.reader(*sequences.shape)(sequences).unbind(2)
            clean += loss(stream[-1])
            for totals, runs in zip(losses, splice(sequences, stream), strict=True):
                totals += totals.new_tensor(list(map(loss, runs)))
                bar.update(unseen.numel())
    n = int(spliced.unseen[:, :-1].sum())
    rows = [
        LayerEvaluation(
            found.layer,
            found.variance_explained,
            found.l0,
            found.dead,
            rebuilt / n,
            ablated / n,
            (ablated - rebuilt) / (ablated - clean) if ablated != clean else 1.0,
            found.by_token_features,
            found.sublayer,
        )
        for found, (rebuilt, ablated) in zip(qualities, losses.tolist(), strict=True)
    ]
    return Evaluation(name, int(text.unseen.sum()), n, clean / n, rows)


def _of_layers(attached: Attached, text: HeldOut) -> tuple[list[LayerQuality], Splice]:
    model = attached.model
    tally = tally_text(model, attached.layers, attached.tokens, text)

    def splice(sequences: Tensor, stream: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        decomposed = attached.decompose(
            [x[:, 1:].flatten(0, 1) for x in stream], TokenPositions.of(sequences)
        )
        for layer, (x, parts) in enumerate(zip(stream, decomposed, strict=True), 1):
            if layer in attached.decomposed:
                values = _rebuilt_and_mean(x[:, 1:], parts.error, tally.mean(layer))
                yield [model.run_from(layer, torch.cat([x[:, :1], value], dim=1)) for value in values]

    return list(map(tally.quality, attached.decomposed)), splice


def _of_sublayers(attached: Attached, text: HeldOut) -> tuple[list[LayerQuality], Splice]:
    model = attached.model
    tallies = tally_sublayers(model, attached.coders, text)

    def splice(sequences: Tensor, stream: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        splits = split_sequences(model, attached.coders, sequences)
        for tally, (split, output, x) in zip(tallies, splits, strict=True):
            values = _rebuilt_and_mean(output.unflatten(0, (len(x), -1)), split.error, tally.mean)
            yield [model.run_with(split.coder.output, value, x) for value in values]

    return [tally.quality() for tally in tallies], splice


def _rebuilt_and_mean(real: Float[Tensor, "batch n width"], error: Tensor, mean: Tensor) -> list[Tensor]:
    return [real - error.view_as(real), mean.to(real.dtype).to(real.device).expand_as(real)]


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
