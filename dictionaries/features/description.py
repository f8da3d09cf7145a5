"""What each feature fires on, from cached residuals, and what it writes to the logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from dictionaries.corpus.cache import ResidualCache, Role
from dictionaries.features.store import Columns, FeatureStore
from dictionaries.language_model import LanguageModel
from dictionaries.layers import Firing, centre
from dictionaries.progress import progress

N_TOKENS = 5  # in each list of tokens
N_TOP = 5  # examples, each from another sequence
QUANTILES = (0.75, 0.5, 0.25)  # of the feature's nonzero activations, with one example each
BEFORE, AFTER = 12, 3  # an example's tokens around its peak
_CHUNK = 1024
_LOGIT_CHUNK = 128

Ints = NDArray[np.int64]


def tokens_to_scan(width: int) -> int:
    """Enough for a feature of average density to fire some hundreds of times."""
    return min(500_000, max(30_000, 10 * width))


@dataclass(frozen=True)
class _Text:
    token: Ints
    previous: Ints
    position: Ints
    role: Ints


@dataclass(frozen=True)
class _Firings:
    """Every nonzero activation, in order of row and then feature."""

    row: Ints
    feature: Ints
    value: NDArray[np.float32]


def describe(
    model: LanguageModel,
    layers: Mapping[int, Firing],
    cache: ResidualCache,
    store: FeatureStore,
    earlier: FeatureStore | None = None,
) -> None:
    """Write every feature's description. Those that `earlier` has are unchanged features, and are kept."""
    text = _Text(*(cache.column(name).numpy() for name in ("token", "previous", "position", "role")))
    with progress("Describing", len(cache) * len(layers)) as bar:
        for layer, own in layers.items():
            features = range(0 if earlier is None else earlier.widths[layer], own.width)
            firings = _fire(own, cache, features, model.device, bar)
            columns = _statistics(firings, text, len(features)) | _logits(model, own, features)
            if earlier is not None:
                columns = {
                    name: np.concatenate([old, columns[name]]) for name, old in earlier.columns(layer).items()
                }
            store.write_columns(layer, columns)
    store.write_spellings([model.spelling(token) for token in range(model.n_tokens)])


def _fire(layer: Firing, cache: ResidualCache, features: range, device: torch.device, bar: tqdm) -> _Firings:
    found = []
    for rows in torch.arange(len(cache)).split(_CHUNK):
        dense = layer.encode(cache.read(layer.reach[:1], rows)[0].to(device).float())[:, features.start :]
        row, feature = dense.nonzero(as_tuple=True)
        found.append((rows[row.cpu()], feature.cpu(), dense[row, feature].cpu()))
        bar.update(len(rows))
    return _Firings(*(torch.cat(column).numpy() for column in zip(*found, strict=True)))


def _ranked(group: Ints, size: NDArray[np.floating], n_groups: int) -> tuple[Ints, Ints]:
    """An order by group and then by falling size, and where each group starts in it."""
    # A positive float's bits sort as it does, so one sort of integers does both.
    order = np.argsort((group << 32) - size.astype(np.float32).view(np.int32))
    return order, np.searchsorted(group[order], np.arange(n_groups + 1))


def _pick(order: Ints, starts: Ints, ranks: Ints) -> Ints:
    """For each group, the entries at `ranks` of its order, or -1 past its end."""
    places = starts[:-1, None] + ranks
    return np.append(order, -1)[np.where(places < starts[1:, None], places, len(order))]


def _top_tokens(
    feature: Ints, token: Ints, size: NDArray[np.floating], width: int
) -> tuple[Ints, NDArray[np.floating]]:
    """For each feature, the tokens with most of its summed activation, and their shares of it."""
    pairs, group = np.unique((feature << 32) + token, return_inverse=True)
    sums = np.bincount(group, size, len(pairs)).astype(np.float64)
    shares = sums / np.bincount(feature, size, width)[pairs >> 32]
    chosen = _pick(*_ranked(pairs >> 32, sums, width), np.arange(N_TOKENS))
    return np.append(pairs & 0xFFFFFFFF, -1)[chosen], np.append(shares, 0)[chosen]


def _statistics(firings: _Firings, text: _Text, width: int) -> Columns:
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

    order, starts = _ranked(feature, size, width)
    sequence = (row - text.position[row])[order]
    # In this order the first firing of a feature in a sequence is its largest there.
    first = np.sort(np.unique((feature[order] << 32) + sequence + 1, return_index=True)[1])
    top = _pick(order[first], np.searchsorted(first, starts), np.arange(N_TOP))
    lower = _pick(order, starts, (np.diff(starts)[:, None] * (1 - np.array(QUANTILES))).astype(int))
    peaks = np.concatenate([top, lower], axis=1)
    peaks[np.tril(peaks[:, :, None] == peaks[:, None], -1).any(2)] = -1  # a rare feature has few to show
    columns |= _examples(firings, text, np.append(row, -1)[peaks], width)
    return {name: _compact(column) for name, column in columns.items()}


def _examples(firings: _Firings, text: _Text, peaks: Ints, width: int) -> Columns:
    offsets = np.arange(-BEFORE, AFTER + 1)
    rows = (peaks[..., None] + offsets).clip(0, len(text.token) - 1)
    shown = (peaks[..., None] >= 0) & (text.position[rows] == text.position[peaks][..., None] + offsets)
    keys, wanted = (
        np.append(firings.row * width + firings.feature, -1),
        rows * width + np.arange(width)[:, None, None],
    )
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


def _logits(model: LanguageModel, layer: Firing, features: range) -> Columns:
    """At unit norm, less the mean logit. Of a crosscoder's decoders, the last that has not faded is used."""
    found = []
    for chunk in torch.tensor(features, device=model.device).split(_LOGIT_CHUNK):
        directions = first = layer.decoder(chunk, layer.reach[0])
        for later in (layer.decoder(chunk, later) for later in layer.reach[1:]):
            directions = later.where((later.norm(dim=1) >= first.norm(dim=1) / 2)[:, None], directions)
        directions = torch.nn.functional.normalize(centre(directions) if model.centred else directions, dim=1)
        logits = model.direct_logits(directions)[:, : model.n_tokens]
        mean = logits.mean(1, keepdim=True)
        up, down = logits.topk(N_TOKENS), logits.topk(N_TOKENS, largest=False)
        found.append((up.indices, up.values - mean, down.indices, down.values - mean))
    names = ("promoted_tokens", "promoted_logits", "suppressed_tokens", "suppressed_logits")
    columns = zip(names, zip(*found, strict=True), strict=True)
    return {name: _compact(torch.cat(parts).cpu().numpy()) for name, parts in columns}


def _compact(column: NDArray[np.generic]) -> NDArray[np.generic]:
    return column.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[column.dtype.kind])
