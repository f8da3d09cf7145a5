"""What each feature fires on in cached activations, and what it writes to the logits.

A training run has such a cache already. For published SAEs and for neurons, `scan` makes one.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from dictionaries.corpus.activations import ActivationCache, Role, check_space
from dictionaries.corpus.sampling import Recorder, read_size
from dictionaries.corpus.shards import MIN_TOKENS, Shards, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.dictionary import Dictionary, HeadMix, centre
from dictionaries.distributed import World
from dictionaries.features.firings import Firings, Ints, TextProperties, pick, ranked, sums_by_value
from dictionaries.features.label_scoring import tested_labels
from dictionaries.features.store import CLASS_GROUPS, Columns, FeatureStore
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import Site
from dictionaries.splitting import carry
from dictionaries.tokens.fitting import TokenFeatures

N_TOKENS = 5  # in each list of tokens
N_RELATED = 20  # of a class: the tokens that have it most
N_TOP = 5  # examples, each from another sequence
QUANTILES = (0.75, 0.5, 0.25)  # of the feature's nonzero activations, with one example each
BEFORE, AFTER = 12, 3  # an example's tokens around its peak
_CHUNK = 1024
_LOGIT_CHUNK = 128


def tokens_to_scan(width: int) -> int:
    """Enough for a feature of average density to fire some hundreds of times."""
    return min(500_000, max(30_000, 10 * width))


def describe(
    model: LanguageModel,
    dictionaries: Sequence[Dictionary],
    cache: ActivationCache,
    text: TextProperties,
    store: FeatureStore,
    earlier: FeatureStore | None = None,
) -> None:
    """Write every feature's description. Those that `earlier` has are unchanged features, and are kept."""
    with progress("Describing", len(cache) * len(dictionaries)) as bar:
        for dictionary in dictionaries:
            group = dictionary.group
            features = range(0 if earlier is None else earlier.widths[group], dictionary.width)
            firings = _fire(model, dictionary, cache, features, bar)
            columns = _statistics(firings, text) | _logits(model, dictionary, features)
            columns |= tested_labels(text, firings, columns["promoted_tokens"])
            if dictionary.mix is not None:
                columns |= _destinations(model, dictionary, dictionary.mix, cache, text)
            if earlier is not None:
                old = earlier.columns(group)
                columns = {name: np.concatenate([old[name], new]) for name, new in columns.items()}
            store.write_columns(group, columns)
    store.write_spellings(list(map(model.spelling, range(model.n_tokens))))


def describe_classes(
    features: TokenFeatures,
    measured: Int[Tensor, "token"],
    text: TextProperties,
    store: FeatureStore,
) -> None:
    """A class is the same in every layer, so it is described once a side, by each token's share of it."""
    classes = features.calibration.classes
    assert classes is not None
    tokens = measured.sort().values
    pieces = [
        classes.encode(classes.summary(features.directions(piece)))
        for piece in tokens.to(features.model.device).split(_CHUNK)
    ]
    members, amounts = (torch.cat(column).cpu().numpy() for column in zip(*pieces, strict=True))
    has, place = amounts.nonzero()
    typical = pick(
        *ranked(members[has, place], amounts[has, place], features.n_classes), np.arange(N_RELATED)
    )
    related = {
        "related_tokens": np.append(tokens.numpy()[has], -1)[typical],
        "related_values": np.append(amounts[has, place], 0)[typical],
    }
    for side, by_row in (("on", text.token), ("after", text.previous)):
        token_rows = np.searchsorted(tokens.numpy(), by_row)
        row, place = (amounts[token_rows] * ((text.position > 1) | (side == "on"))[:, None]).nonzero()
        order = np.lexsort((members[token_rows[row], place], row))
        row = row[order]
        cell = token_rows[row], place[order]
        firings = Firings(row, members[cell], amounts[cell].astype(np.float32), features.n_classes)
        columns = _statistics(firings, text) | related | tested_labels(text, firings, only=side)
        store.write_columns(CLASS_GROUPS[side], columns)


def _fire(
    model: LanguageModel, dictionary: Dictionary, cache: ActivationCache, features: range, bar: tqdm
) -> Firings:
    found = []
    for rows in torch.arange(len(cache)).split(_CHUNK):
        x = cache.read(dictionary.input, rows).to(model.device, model.dtype)
        row, feature, value = (column.cpu() for column in dictionary.firing(x))
        is_new = feature >= features.start
        found.append((rows[row[is_new]], feature[is_new] - features.start, value[is_new]))
        bar.update(len(rows))
    row, feature, value = (torch.cat(column) for column in zip(*found, strict=True))
    return Firings(row.numpy(), feature.numpy(), value.numpy(), len(features))


def _top_tokens(
    feature: Ints, token: Ints, size: NDArray[np.floating], width: int
) -> tuple[Ints, NDArray[np.floating]]:
    """For each feature, the tokens with most of its summed activation, and their shares of it."""
    owner, token, sums = sums_by_value(feature, token, size)
    shares = sums / np.bincount(feature, size, width)[owner]
    chosen = pick(*ranked(owner, sums, width), np.arange(N_TOKENS))
    return np.append(token, -1)[chosen], np.append(shares, 0)[chosen]


def _statistics(firings: Firings, text: TextProperties) -> Columns:
    width = firings.width
    counted = text.role[firings.row] != Role.PREFIX
    row, feature, size = firings.row[counted], firings.feature[counted], np.abs(firings.value[counted])
    total = np.maximum(np.bincount(feature, size, width), np.finfo(np.float32).tiny)
    position = np.bincount(feature, size * text.position[row], width) / total
    spread = np.bincount(feature, size * (text.position[row] - position[feature]) ** 2, width) / total
    columns = {
        "firings": np.bincount(feature, minlength=width),
        "density": np.bincount(feature, minlength=width) / max(1, (text.role != Role.PREFIX).sum()),
        "position_mean": position,
        "position_spread": np.sqrt(spread) / text.position[text.role != Role.PREFIX].std(),
    }
    for name, tokens in (("on", text.token), ("after", text.previous)):
        columns[f"{name}_tokens"], columns[f"{name}_shares"] = _top_tokens(feature, tokens[row], size, width)

    order, starts = ranked(feature, size, width)
    sequence = (row - text.position[row])[order]
    # In this order the first firing of a feature in a sequence is its largest there.
    first = np.sort(np.unique((feature[order] << 32) + sequence + 1, return_index=True)[1])
    top = pick(order[first], np.searchsorted(first, starts), np.arange(N_TOP))
    lower = pick(order, starts, (np.diff(starts)[:, None] * (1 - np.array(QUANTILES))).astype(int))
    peaks = np.concatenate([top, lower], axis=1)
    peaks[np.tril(peaks[:, :, None] == peaks[:, None], -1).any(2)] = -1  # a rare feature has few to show
    return columns | _examples(firings, text, np.append(row, -1)[peaks], width)


def _examples(firings: Firings, text: TextProperties, peaks: Ints, width: int) -> Columns:
    offsets = np.arange(-BEFORE, AFTER + 1)
    rows = (peaks[..., None] + offsets).clip(0, len(text.token) - 1)
    shown = (peaks[..., None] >= 0) & (text.position[rows] == text.position[peaks][..., None] + offsets)
    keys = np.append(firings.row * width + firings.feature, -1)
    wanted = rows * width + np.arange(width)[:, None, None]
    found = np.searchsorted(keys[:-1], wanted)
    quantiles: Sequence[float] = (1.0,) * N_TOP + QUANTILES
    return {
        "example_tokens": np.where(shown, text.token[rows], -1),
        "example_activations": np.where(
            shown & (keys[found] == wanted), np.append(firings.value, 0)[found], 0.0
        ),
        "example_peak": np.where(peaks >= 0, BEFORE, -1),
        "example_quantile": np.broadcast_to(quantiles, peaks.shape),
        "example_focus": (peaks >= 0) & (text.role[peaks] == Role.FOCUS),
    }


def _logits(model: LanguageModel, dictionary: Dictionary, features: range) -> Columns:
    """What each feature's direction adds to the logits at unit norm, less the mean logit."""
    found = []
    for chunk in torch.tensor(features, device=model.device).split(_LOGIT_CHUNK):
        directions = model.written(dictionary.output, dictionary.final_direction(chunk))
        directions = normalize(centre(directions) if model.centred else directions, dim=1)
        logits = model.direct_logits(directions)[:, : model.n_tokens]
        mean = logits.mean(1, keepdim=True)
        up, down = logits.topk(N_TOKENS), logits.topk(N_TOKENS, largest=False)
        found.append((up.indices, up.values - mean, down.indices, down.values - mean))
    names = ("promoted_tokens", "promoted_logits", "suppressed_tokens", "suppressed_logits")
    columns = zip(names, zip(*found, strict=True), strict=True)
    return {name: torch.cat(parts).cpu().numpy() for name, parts in columns}


def _destinations(
    model: LanguageModel, dictionary: Dictionary, mix: HeadMix, cache: ActivationCache, text: TextProperties
) -> Columns:
    """The tokens at which most of each multi-token feature arrives, and each head's share in carrying it.

    Both are by squares, as variance is. A little of a feature arrives everywhere, and would hide the rest.
    """
    n = int(text.position.max())  # the rows of a sequence
    types, type_of = torch.from_numpy(text.token).unique(return_inverse=True)
    by_type = torch.zeros(len(types), dictionary.width)
    attended = torch.zeros_like(mix.weights)
    for rows in torch.arange(len(cache)).split(n * read_size(n + 1)):
        x, pattern = (
            cache.read(site, rows).to(model.device, model.dtype).unflatten(0, (-1, n))
            for site in (dictionary.input, Site(dictionary.sublayer, "pattern"))
        )
        carried = carry(dictionary, mix, x, pattern)
        by_type.index_add_(0, type_of[rows], carried.arrived.square().cpu().float())
        received = carried.activations[..., None].square() * pattern[..., 1:].square().sum(1).mT[:, :, None]
        attended.index_add_(0, carried.features.flatten(), received.flatten(0, 2))
    shares, top = normalize(by_type.T, p=1, dim=1).topk(min(len(types), N_TOKENS))
    by_head = normalize(attended * mix.weights.square(), p=1, dim=1)
    return {
        "destination_tokens": types[top].where(shares > 0, -1).numpy(),
        "destination_shares": shares.numpy(),
        "head_weights": mix.weights.cpu().numpy(),
        "head_shares": by_head.cpu().numpy(),
    }


@torch.no_grad()
def scan(
    model: LanguageModel,
    dictionaries: Sequence[Dictionary],
    store: FeatureStore,
    length: int,
    sources: Sources,
    tokens: int,
) -> None:
    """Runs the dictionaries over the user's text, or the model's own, and stores what they fire on."""
    if tokens < MIN_TOKENS:
        raise ValueError(f"{tokens} tokens are too few to find examples in: ask for at least {MIN_TOKENS}")
    sites = (site for one in dictionaries for site in one.sites if site == one.input or one.mix is not None)
    recorder = Recorder(model, sites, length)
    n = n_sequences(tokens, length)
    store.home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store.home, prefix=".", suffix=".partial") as folder:
        shards = Shards(recorder, Path(folder), seed=0)
        n = shards.store_text(sources, n) if sources.names else n
        check_space(store.home, recorder, n * (length - 1), "ask for fewer tokens")
        spans = split_evenly(range(n), recorder.batch_size(length))
        cache = ActivationCache(shards.fill(spans, World()))
        store.forget_scan()
        describe(model, dictionaries, cache, TextProperties(model, cache), store)
