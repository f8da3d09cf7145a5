"""How well dictionaries of sublayers predict their outputs, on text that they were not trained on."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.corpus.shards import HeldOut
from dictionaries.dictionary import centre
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import Site, Sublayer
from dictionaries.splitting import Coder, Split, split_outputs
from dictionaries.storage.manifest import LayerQuality


def visible(coder: Coder, centred: bool, x: Float[Tensor, "n d_out"]) -> Float[Tensor, "n d_out"]:
    """An output or an error, less any mean over d_model that the model cannot see."""
    return centre(x) if centred and coder.writes in ("raw", "write") else x


class SublayerTally:
    """Sums over batches of one sublayer's outputs."""

    def __init__(self, coder: Coder, centred: bool) -> None:
        self.coder = coder
        self.n = 0
        self._centred = centred
        self._total = torch.zeros((), dtype=torch.float64)
        self._squares = 0.0
        self._errors = 0.0
        self._active = 0
        self._fired = torch.zeros(coder.features.width, dtype=torch.bool)

    def add(self, split: Split, output: Float[Tensor, "row d_out"], counted: Bool[Tensor, "row"]) -> None:
        """A multi-token feature counts where it fires, which is at its source."""
        output, error = (
            visible(self.coder, self._centred, x[counted]).cpu().double() for x in (output, split.error)
        )
        self.n += len(output)
        self._total = self._total + output.sum(0)
        self._squares += float(output.square().sum())
        self._errors += float(error.square().sum())
        fired = split.active.feature[counted[split.active.position]]
        if (carried := split.carried) is not None:
            fired = carried.features.flatten(0, 1)[
                (carried.activations.flatten(0, 1) != 0) & counted[:, None]
            ]
        self._active += len(fired)
        self._fired[fired.cpu()] = True

    @property
    def mean(self) -> Float[Tensor, "d_out"]:
        return self._total / self.n

    def quality(self) -> LayerQuality:
        sublayer = self.coder.sublayer
        variance = self._squares / self.n - float(self.mean.square().sum())
        if not self._errors < torch.inf:
            raise ValueError(f"the dictionary of {sublayer} gives NaN or infinite values: train it again")
        return LayerQuality(
            layer=sublayer.block,
            variance_explained=1 - self._errors / self.n / variance if variance > 0 else 0.0,
            l0=self._active / self.n,
            dead=float((~self._fired).double().mean()),
            variance=variance,
            sublayer=sublayer.kind,
        )


def split_sequences(
    model: LanguageModel, coders: Sequence[Coder], sequences: Int[Tensor, "batch length"]
) -> Iterator[tuple[Split, Float[Tensor, "row d_out"], Float[Tensor, "batch length d_model"]]]:
    """For each coder: its split, its sublayer's output, and the stream that enters its block."""
    inputs = {coder: Site(Sublayer(coder.sublayer.block, "attention"), "stream") for coder in coders}
    layout = model.layout(
        (site for coder in coders for site in (inputs[coder], *coder.sites)), sequences.shape[1]
    )
    packed = model.viewed(layout).reader(*sequences.shape)(sequences.to(model.device))
    value_at = partial(layout.unpack, packed=packed[:, 1:])
    for split in split_outputs(coders, value_at):
        yield split, value_at(split.coder.output).flatten(0, 1), layout.unpack(inputs[split.coder], packed)


def tally_sublayers(model: LanguageModel, coders: Sequence[Coder], text: HeldOut) -> list[SublayerTally]:
    tallies = [SublayerTally(coder, model.centred) for coder in coders]
    with progress("Measuring", text.unseen.numel()) as bar:
        for sequences, unseen in text.pieces():
            for tally, (split, output, _) in zip(
                tallies, split_sequences(model, coders, sequences), strict=True
            ):
                tally.add(split, output, unseen.flatten().to(model.device))
            bar.update(unseen.numel())
    return tallies
