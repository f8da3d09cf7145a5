"""Describing the features of sublayers' dictionaries, from a cache that is laid out for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import ActivationCache
from dictionaries.corpus.layout import Layout
from dictionaries.features.description import N_TOKENS, described
from dictionaries.features.store import Columns, FeatureStore
from dictionaries.features.text_properties import TextProperties
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import LETTERS, Site
from dictionaries.splitting import Coder, carry


@dataclass(frozen=True)
class _Cached:
    """A coder's features as a description takes them: from the cache's columns, and into the stream."""

    model: LanguageModel
    coder: Coder
    layout: Layout

    @property
    def width(self) -> int:
        return self.coder.features.width

    @property
    def reach(self) -> range:
        return range(1)

    def encode(self, x: Float[Tensor, "n columns"]) -> Float[Tensor, "n width"]:
        return self.coder.features.encode(x[:, : self.layout.widths[self.coder.input]].to(self.model.dtype))

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        """All that a feature writes, in any block."""
        return self.model.written(self.coder.output, self.coder.written_below(self.model.n_layers, features))


def describe_coders(
    model: LanguageModel, coders: Sequence[Coder], layout: Layout, cache: ActivationCache, store: FeatureStore
) -> None:
    """A multi-token feature is described where it fires, and then by where it arrives and by its heads."""
    text = TextProperties(model.viewed(layout), cache)
    with progress("Describing", len(cache) * len(coders)) as bar:
        for coder in coders:
            cached = _Cached(model, coder, layout)
            columns = described(
                model, cached, layout.columns[coder.input], cache, text, range(cached.width), bar
            )
            if coder.features.mix is not None:
                columns |= _destinations(model, coder, layout, cache, text)
            store.parts[LETTERS[coder.sublayer.kind]].write_columns(coder.sublayer.block, columns)
    spellings = [model.spelling(token) for token in range(model.n_tokens)]
    for part in (*store.parts.values(), store):
        part.write_spellings(spellings)


def _destinations(
    model: LanguageModel, coder: Coder, layout: Layout, cache: ActivationCache, text: TextProperties
) -> Columns:
    """The tokens at which most of each feature arrives, and each head's share in carrying it.

    Both are by squares, as variance is. A little of a feature arrives everywhere, and would hide the rest.
    """
    features = coder.features
    mix = features.mix
    assert mix is not None
    n = layout.length - 1
    columns = layout.span(coder.sites)
    types, type_of = torch.from_numpy(text.token).unique(return_inverse=True)
    by_type = torch.zeros(len(types), features.width)
    attended = torch.zeros_like(mix.weights)
    for rows in torch.arange(len(cache)).split(n * sampling.read_size(layout.length)):
        packed = cache.read(columns, rows).to(model.device, model.dtype).transpose(0, 1).unflatten(0, (-1, n))
        pattern = layout.unpack(Site(coder.sublayer, "pattern"), packed, columns.start)
        carried = carry(features, mix, layout.unpack(coder.input, packed, columns.start), pattern)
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
