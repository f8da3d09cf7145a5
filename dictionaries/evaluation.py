"""How well dictionaries rebuild held-out text, and how much of the model's loss that recovers."""

import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries import seeds
from dictionaries.attached import Attached
from dictionaries.corpus import sampling
from dictionaries.corpus.held_out import HeldOut, hold_out
from dictionaries.corpus.shards import check_enough, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.folder import read_text
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.quality import tally_text
from dictionaries.tokens.places import Places

_TOKENS = 25_000
_LOGIT_ROWS = 128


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
    generator = seeds.generator(0, "evaluation")
    with progress("Sampling", n * (length - 1)) as bar:
        spans = split_evenly(range(n), sampling.batch_size(model, length))
        samples = [sampling.sample(model, len(span), length, generator, bar).sequences for span in spans]
    return hold_out(torch.cat(samples), []), "the model's own samples"


@torch.no_grad()
def evaluate(attached: Attached, sources: Sources, tokens: int | None, loss_tokens: int) -> Evaluation:
    """One layer is replaced at a time. Position 0 has no dictionary, and keeps its own residual."""
    if (fewest := loss_tokens if tokens is None else min(tokens, loss_tokens)) < 1:
        raise ValueError(f"{fewest} tokens cannot be measured on: ask for some hundreds or more")
    model = attached.model
    layers = attached.decomposed
    text, name = _text(attached, sources, tokens)
    tally = tally_text(model, attached.layers, attached.tokens, text)
    spliced = text.first(loss_tokens)
    if not spliced.unseen[:, :-1].any():
        raise ValueError(f"the first {loss_tokens} held-out tokens were all trained on too: ask for more")
    clean, losses = 0.0, {layer: [0.0, 0.0] for layer in layers}
    with progress("Splicing", spliced.unseen.numel() * len(layers)) as bar:
        for sequences, unseen in spliced.pieces():
            sequences, counted = sequences.to(model.device), unseen[:, :-1].to(model.device)
            stream = model.reader(*sequences.shape)(sequences).unbind(2)
            clean += _summed_loss(model, stream[-1], sequences, counted)
            decomposed = attached.decompose([x[:, 1:].flatten(0, 1) for x in stream], Places.of(sequences))
            for layer, (x, parts) in enumerate(zip(stream, decomposed, strict=True), 1):
                if layer not in layers:
                    continue
                rebuilt = x[:, 1:] - parts.error.view_as(x[:, 1:])
                for i, rest in enumerate(
                    (rebuilt, tally.mean(layer).to(x.dtype).to(x.device).expand_as(rebuilt))
                ):
                    last = model.run_from(layer, torch.cat([x[:, :1], rest], dim=1))
                    losses[layer][i] += _summed_loss(model, last, sequences, counted)
                bar.update(unseen.numel())

    n, rows = int(spliced.unseen[:, :-1].sum()), []
    for layer, (loss, ablated) in losses.items():
        found, recovered = tally.quality(layer), (ablated - loss) / (ablated - clean)
        rows.append(
            LayerEvaluation(
                layer,
                found.variance_explained,
                found.l0,
                found.dead,
                loss / n,
                ablated / n,
                recovered,
                found.by_token_features,
            )
        )
    return Evaluation(name, tally.n, n, clean / n, rows)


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
