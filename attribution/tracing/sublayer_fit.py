"""How well each sublayer's dictionary suits one prompt.

A graph adds up whatever a dictionary reads, because the error takes the rest. So only these figures can show
that a dictionary was given the wrong input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import torch
from jaxtyping import Int
from torch import Tensor

from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.forward import ForwardPass
from attribution.engine.sublayer_writes import SplitWrites, sublayer_pass
from dictionaries.attached import Attached
from dictionaries.dictionary import Dictionary, sink_sized, visible
from dictionaries.sites import INPUTS
from graphs.schema.tables import SublayerFit

_PLAUSIBLE = 0.1  # the least variance explained, for the median dictionary of a kind
_WORSE_THAN_NONE = -0.5  # and for any one
_CLEARLY_BETTER = 0.1
_LEAST_TOKENS = 4  # that give a prompt a variance of its own
_CHECK = "check with `qktrace evaluate` that they suit this model and this text"
_HOOKS = {"stream": "hook_resid_mid", "normalised": "ln2.hook_normalized", "normed": "mlp.hook_in"}


def usual_positions(forward: ForwardPass) -> Int[Tensor, "n"]:
    """Those after the sink, but for any that is as long as a sink, which would be most of the variance."""
    return forward.positions[1:][~sink_sized(x[1:] for x in forward.residuals)]


def measure(basis: TranscoderBasis, dictionaries: Attached) -> tuple[list[SublayerFit], list[str]]:
    """Each dictionary's figures, and warnings where they are implausible."""
    rows = [_fit(basis, basis.splits, dictionaries, dictionary) for dictionary in dictionaries.sublayers]
    return rows, list(_warnings(basis, dictionaries, rows))


def _fit(
    basis: TranscoderBasis, splits: SplitWrites, dictionaries: Attached, dictionary: Dictionary
) -> SublayerFit:
    """The error is set against held-out text's variance if that is known, and else against the prompt's."""
    split = splits[dictionary.sublayer.depth].split
    centred = dictionaries.model.centred
    usual = usual_positions(basis.forward)
    if dictionaries.manifest is not None:
        variance = dictionaries.manifest.quality[
            dictionaries.manifest.sublayers.index(dictionary.sublayer)
        ].variance
    else:
        output = visible(
            dictionary.output,
            centred,
            sublayer_pass(basis.forward, dictionary.sublayer).value(dictionary.writes)[usual],
        )
        variance = float(output.var(0).sum()) if len(output) >= _LEAST_TOKENS else 0.0
    error = float(visible(dictionary.output, centred, split.error[usual - 1]).square().sum(1).mean())
    if split.carried is None:
        active = torch.isin(split.active.position, usual - 1)
    else:
        active = split.carried.activations[:, usual - 1]
    return SublayerFit(
        *dictionary.sublayer,
        dictionary=dictionary.description,
        reads=dictionary.reads,
        variance_explained=1 - error / variance if variance > 0 else None,
        l0=int(active.count_nonzero()) / len(usual),
    )


def _median(rows: Sequence[SublayerFit]) -> float:
    return median(row.variance_explained or 0.0 for row in rows)


def _warnings(basis: TranscoderBasis, dictionaries: Attached, rows: Sequence[SublayerFit]) -> Iterator[str]:
    is_published = dictionaries.manifest is None
    for kind in ("attention", "mlp"):
        fits = [row for row in rows if row.sublayer == kind and row.variance_explained is not None]
        if not fits:
            continue
        fault = _fault(fits)
        # In a LayerNorm model, TransformerLens's `hook_normalized` is after the gain unless that is folded.
        is_in_doubt = dictionaries.model.centred and fits[0].reads == "normalised"
        better = ""
        if is_published and (fault or is_in_doubt):
            sublayers = [
                dictionary for dictionary in dictionaries.sublayers if dictionary.sublayer.kind == kind
            ]
            better = _better_input(basis, dictionaries, sublayers, _median(fits))
        if fault:
            remedy = better or (_CHECK if is_published else "train on more text, or on text like it")
            doubt = "so little that its features may mean nothing"
            yield f"on this prompt {fault} of the variance, {doubt}: {remedy}"
        elif better:
            yield f"on this prompt {_explained(fits)} of the variance: {better}"


def _explained(fits: Sequence[SublayerFit]) -> str:
    return f"the median {fits[0].dictionary} explains {_median(fits):.2f}"


def _fault(fits: Sequence[SublayerFit]) -> str:
    """What is implausible in the figures of one kind of sublayer, if anything."""
    worst = min(fits, key=lambda row: row.variance_explained or 0.0)
    if _median(fits) < _PLAUSIBLE:
        return _explained(fits)
    if _median([worst]) < _WORSE_THAN_NONE:
        return f"the {worst.dictionary} of block {worst.layer} explains {_median([worst]):.2f}"
    return ""


def _better_input(
    basis: TranscoderBasis, dictionaries: Attached, sublayers: Sequence[Dictionary], now: float
) -> str:
    """Tries transcoders on the MLP's other inputs, and says which one they seem to have been trained on."""
    if any(dictionary.reads not in INPUTS or dictionary.sublayer.kind != "mlp" for dictionary in sublayers):
        return ""
    found = {}
    for place in (place for place in INPUTS if place != sublayers[0].reads):
        moved = [replace(dictionary, reads=place) for dictionary in sublayers]
        splits = SplitWrites(basis.forward, moved)
        found[place] = _median([_fit(basis, splits, dictionaries, dictionary) for dictionary in moved])
    best = max(found, key=found.__getitem__)
    if found[best] < max(now, 0) + _CLEARLY_BETTER:
        return ""
    return (
        f"they read the stream {INPUTS[sublayers[0].reads]}, and would explain {found[best]:.2f} "
        f"{INPUTS[best]}. If they were trained so, name {_HOOKS[best]} as their input hook"
    )
