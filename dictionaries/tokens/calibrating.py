"""Finding the means and the position directions of token features, from some text."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries import seeds
from dictionaries.corpus.sampling import read_size
from dictionaries.kept import cache_path
from dictionaries.language_model import LanguageModel
from dictionaries.layers import centre
from dictionaries.progress import progress
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.features import POSITION, TokenFeatures
from dictionaries.tokens.passage import SENTENCES
from dictionaries.tokens.places import Places
from dictionaries.tokens.positions import fit_knots, knots_between
from dictionaries.tokens.probe import Measured, Measurer, Probe

Measure = Callable[[Int[Tensor, "token"]], Measured]
Residuals = Float[Tensor, "n layer d_model"]

_SEQUENCES = 16
_LENGTH = 64
_LONG_SEQUENCES = 2
_LONGEST = 2048


def calibrate(
    model: LanguageModel, probe: Probe, measure: Measure, places: Places, residuals: Residuals
) -> Calibration:
    """Without classes. The positions of `places` must cover all from 1 to their last."""
    tokens, counts = places.token.unique(return_counts=True)
    size = read_size(1)
    pieces = zip(tokens.split(size), (counts / len(places)).split(size), strict=True)
    mean = sum(torch.einsum("t,tsld->sld", share.to(residuals), measure(some)) for some, share in pieces)
    assert isinstance(mean, Tensor)
    knots = knots_between(1, int(places.position.max()))
    bias = residuals.mean(0)
    found = Calibration(
        probe,
        mean,
        centre(bias) if model.centred else bias,
        knots,
        residuals.new_zeros(model.n_layers, len(knots), model.d_model),
    )
    left = _without_tokens(TokenFeatures(model, found, True, measure), places, residuals)
    at_knots = torch.stack([fit_knots(knots, places.position, x) for x in left]).to(model.device)
    bias = _mean_over_positions(knots, at_knots)
    found = replace(found, bias=bias, positions=at_knots - bias[:, None])
    return _extended(model, found, measure, places.token) if model.learned_positions else found


def _mean_over_positions(
    knots: Int[Tensor, "knot"], at_knots: Float[Tensor, "layer knot d_model"]
) -> Float[Tensor, "layer d_model"]:
    if len(knots) == 1:
        return at_knots[:, 0]
    return torch.trapezoid(at_knots, knots.to(at_knots)[None, :, None], dim=1) / int(knots[-1] - knots[0])


def _without_tokens(
    features: TokenFeatures, places: Places, residuals: Residuals
) -> Float[Tensor, "layer n d_model"]:
    """The centred residuals less `on` and `after`."""
    model = features.model
    left = (centre(residuals) if model.centred else residuals.clone()).transpose(0, 1)
    for start in range(0, len(places), size := read_size(1)):
        rows = features.at(places[start : start + size])
        for layer, x in enumerate(left[:, start : start + size], 1):
            fit = rows.fit(layer, x)
            x -= fit.total - fit.directions[:, POSITION]
    return left


def _extended(
    model: LanguageModel, found: Calibration, measure: Measure, tokens: Int[Tensor, "n"]
) -> Calibration:
    """Learned position embeddings go on changing, so the directions are followed to the context's end.

    That takes long sequences, which are these tokens in a random order. They are unlike real text, so only
    the change from the last knot is taken from them.
    """
    first, last = int(found.knots[-1]), min(model.context, _LONGEST) - 1
    if first >= last:
        return found
    drawn = torch.randint(len(tokens), (_LONG_SEQUENCES, last + 1), generator=seeds.generator(0, "positions"))
    sequences = tokens.cpu()[drawn]
    sequences[:, 0] = model.bos
    places = Places.of(sequences)
    left = _without_tokens(TokenFeatures(model, found, True, measure), places, _read(model, sequences))
    knots = knots_between(first, last)
    later = places.position >= first // 2  # earlier ones count as the first knot, and steady it
    at_knots = torch.stack([fit_knots(knots, places.position[later], x[later]) for x in left])
    changes = (at_knots[:, 1:] - at_knots[:, :1]).to(model.device)
    positions = torch.cat([found.positions, found.positions[:, -1:] + changes], dim=1)
    return replace(found, knots=torch.cat([found.knots, knots[1:]]), positions=positions)


def _read(model: LanguageModel, sequences: Int[Tensor, "batch length"]) -> Residuals:
    batches: Iterable[Tensor] = sequences.to(model.device).split(read_size(sequences.shape[1]))
    return torch.cat([model.reader(*batch.shape)(batch)[:, 1:].flatten(0, 1) for batch in batches])


@torch.inference_mode(False)
@torch.no_grad()
def token_features_of(model: LanguageModel) -> TokenFeatures:
    """Token features with no training. They are calibrated on a fixed passage, once for each model.

    Nothing is sampled, so that a graph has the same components on every machine.
    """
    probe = Probe.of(model)
    sequences = _passage(model)
    inputs = model.identity, sequences.tolist(), probe.contexts.tolist()
    path = cache_path("token-features", *inputs).with_suffix(".safetensors")
    if not path.is_file():
        with progress(
            f"Calibrating token features, once for {model.name or 'this model'}", 2, unit="steps"
        ) as bar:
            residuals = _read(model, sequences)
            bar.update()
            calibrate(model, probe, Measurer(model, probe), Places.of(sequences), residuals).save(path)
            bar.update()
    calibration = Calibration.load(path, "delete it, and it is made again")
    return TokenFeatures(model, calibration, False, Measurer(model, probe, on_disk=True))


def _passage(model: LanguageModel) -> Int[Tensor, "sequence length"]:
    """Each sequence starts at another sentence."""
    length = min(_LENGTH, model.context)
    sequences = []
    for i in range(_SEQUENCES):
        first = i * len(SENTENCES) // _SEQUENCES
        ids = model.encode(" ".join(SENTENCES[first:] + SENTENCES[:first]))
        sequences.append([model.bos, *ids[: length - 1]])
    return torch.tensor(sequences)
