"""What each feature fires on, from cached residuals, and what it writes to the logits."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.corpus.activations import ActivationCache, Role
from dictionaries.dictionary import Firing, centre
from dictionaries.features.firings import Firings, Ints, pick, ranked, sums_by_value
from dictionaries.features.label_scoring import tested_labels
from dictionaries.features.store import CLASS_LAYER, Columns, FeatureStore, untested
from dictionaries.features.text_properties import TextProperties
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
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
    layers: Mapping[int, Firing],
    cache: ActivationCache,
    text: TextProperties,
    store: FeatureStore,
    earlier: FeatureStore | None = None,
) -> None:
    """Write every feature's description. Those that `earlier` has are unchanged features, and are kept."""
    with progress("Describing", len(cache) * len(layers)) as bar:
        for layer, dictionary in layers.items():
            features = range(0 if earlier is None else earlier.widths[layer], dictionary.width)
            columns = described(model, dictionary, dictionary.reach[:1], cache, text, features, bar)
            if earlier is not None:
                old = untested(earlier.widths[layer]) | earlier.columns(layer)
                columns = {name: np.concatenate([old[name], new]) for name, new in columns.items()}
            store.write_columns(layer, columns)
    store.write_spellings([model.spelling(token) for token in range(model.n_tokens)])


def described(
    model: LanguageModel,
    layer: Firing,
    reads: range,
    cache: ActivationCache,
    text: TextProperties,
    features: range,
    bar: tqdm,
) -> Columns:
    """The descriptions of some features of a layer, which `reads` those columns of the cache."""
    firings = _fire(layer, reads, cache, features, model.device, bar)
    columns = _statistics(firings, text) | _logits(model, layer, features)
    return columns | tested_labels(text, firings, columns["promoted_tokens"])


def describe_classes(
    features: TokenFeatures,
    measured: Int[Tensor, "token"],
    text: TextProperties,
    stores: Mapping[str, FeatureStore],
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
        stores[side].write_columns(CLASS_LAYER, columns)


def _fire(
    layer: Firing, reads: range, cache: ActivationCache, features: range, device: torch.device, bar: tqdm
) -> Firings:
    found = []
    for rows in torch.arange(len(cache)).split(_CHUNK):
        x = cache.read(reads, rows).transpose(0, 1).flatten(1)
        dense = layer.encode(x.to(device).float())[:, features.start :]
        row, feature = dense.nonzero(as_tuple=True)
        found.append((rows[row.cpu()], feature.cpu(), dense[row, feature].cpu()))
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
    return {name: torch.cat(parts).cpu().numpy() for name, parts in columns}
