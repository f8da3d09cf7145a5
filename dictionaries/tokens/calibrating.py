"""Finding the means and the position directions of token features, from some text."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.corpus.sampling import Recorder, read, read_size, seeded
from dictionaries.dictionary import centre
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import residual_sites
from dictionaries.storage.user_cache import cache_path
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.fitting import POSITION, TokenFeatures
from dictionaries.tokens.measuring import Measured, Measurer, Templates
from dictionaries.tokens.positions import TokenPositions, fit_knots, knots_between

Measure = Callable[[Int[Tensor, "token"]], Measured]
Residuals = Float[Tensor, "n layer d_model"]

_SEQUENCES = 16
_LENGTH = 64
_LONG_SEQUENCES = 2
_LONGEST = 2048

# The text to calibrate on when there is no corpus. Saved graphs are reloaded with the token features that it
# gives, so it must never change.
_SENTENCES = (
    "The council voted on Tuesday to keep the old library open for another two years.",
    "I didn't think much of it at first, but after a week I was using it every day.",
    "In 1984 the company moved to Chicago, where it built a second factory.",
    '"We have to be careful," she said. "Nobody knows how deep the water is."',
    "To install the update, open the settings menu and choose your device from the list.",
    "Prices rose by 3.5 percent in March, according to figures that were released last night.\n",
    "He scored twice in the second half, and the home team won its fourth game of the season.",
    "What would you do if you had a whole summer with nothing to worry about?",
    "These cells (which are found mainly in the liver) break down fat and store the energy.",
    "Mix the flour with a little salt, add the eggs, and leave it to rest for 20 minutes.",
    "Police said that a man was taken to hospital after the crash near the bridge.\n",
    "Her first novel tells the story of a family that leaves Ireland during the war.",
    "If the function returns an error, the file is closed and no data is written.",
    "There are many reasons why people move to large cities, and work is only one of them.",
    "Thanks for reading! Let us know what you think in the comments below.\n",
    "The President is expected to meet with leaders from Europe and Japan next month.",
    "It was already dark when they reached the village, so Peter knocked on the nearest door.",
    "A new study suggests that children who sleep well do better at school.",
    "The album has twelve songs, most of which were recorded live in London.",
    "You can also pay by card, though some small shops will only take cash.\n",
    "Under the law, a court may order the owner to repair or replace the goods.",
    "My brother and I used to spend hours playing this game when we were kids.",
    "The river flows north through the mountains before it turns toward the sea.",
    "Step 2: check that all of the parts are in the box, then read the instructions.",
)


def calibrate(
    model: LanguageModel, templates: Templates, measure: Measure, places: TokenPositions, residuals: Residuals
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
        templates,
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
    features: TokenFeatures, places: TokenPositions, residuals: Residuals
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
    drawn = torch.randint(len(tokens), (_LONG_SEQUENCES, last + 1), generator=seeded(0, "positions"))
    sequences = tokens.cpu()[drawn]
    sequences[:, 0] = model.bos
    places = TokenPositions.of(sequences)
    left = _without_tokens(TokenFeatures(model, found, True, measure), places, _read(model, sequences))
    knots = knots_between(first, last)
    later = places.position >= first // 2  # earlier ones count as the first knot, and steady it
    at_knots = torch.stack([fit_knots(knots, places.position[later], x[later]) for x in left])
    changes = (at_knots[:, 1:] - at_knots[:, :1]).to(model.device)
    positions = torch.cat([found.positions, found.positions[:, -1:] + changes], dim=1)
    return replace(found, knots=torch.cat([found.knots, knots[1:]]), positions=positions)


def _read(model: LanguageModel, sequences: Int[Tensor, "batch length"]) -> Residuals:
    recorder = Recorder(model, residual_sites(model.n_layers), sequences.shape[1])
    batches = (read(recorder, some).activations for some in sequences.split(read_size(recorder.length)))
    return torch.cat(
        [torch.stack([batch[site] for site in recorder.sites], 2).flatten(0, 1) for batch in batches]
    )


@torch.inference_mode(False)
@torch.no_grad()
def token_features_of(model: LanguageModel) -> TokenFeatures:
    """Token features with no training. They are calibrated on a fixed text, once for each model.

    Nothing is sampled, so that a graph has the same components on every machine.
    """
    templates = Templates.of(model)
    sequences = _fixed_text(model)
    inputs = model.identity, sequences.tolist(), templates.contexts.tolist()
    path = cache_path("token-features", *inputs).with_suffix(".safetensors")
    try:
        calibration = Calibration.load(path, "it is made again")
    except ValueError:  # it is missing or damaged
        title = f"Calibrating token features, once for {model.name or 'this model'}"
        with progress(title, 2, unit="steps") as bar:
            residuals = _read(model, sequences)
            bar.update()
            positions = TokenPositions.of(sequences)
            calibration = calibrate(model, templates, Measurer(model, templates), positions, residuals)
            bar.update()
        with suppress(OSError):  # a folder that cannot be written costs only time
            calibration.save(path)
    return TokenFeatures(model, calibration, False, Measurer(model, templates, on_disk=True))


def _fixed_text(model: LanguageModel) -> Int[Tensor, "sequence length"]:
    """Each sequence starts at another sentence."""
    length = min(_LENGTH, model.context)
    sequences = []
    for i in range(_SEQUENCES):
        first = i * len(_SENTENCES) // _SEQUENCES
        ids = model.encode(" ".join(_SENTENCES[first:] + _SENTENCES[:first]))
        sequences.append([model.bos, *ids[: length - 1]])
    return torch.tensor(sequences)
