"""Sites inside blocks, laid out as a model's layers, so that they are sampled and cached as residuals are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.sites import Site


@dataclass(frozen=True)
class Layout:
    """A column holds `d_model` numbers for a token, and a wider site takes several. They count from 1."""

    widths: Mapping[Site, int]
    d_model: int
    length: int  # of a sequence, and so the number of keys in a pattern

    @cached_property
    def columns(self) -> dict[Site, range]:
        ends = accumulate((-(-width // self.d_model) for width in self.widths.values()), initial=1)
        return {site: range(*pair) for site, pair in zip(self.widths, pairwise(ends), strict=True)}

    @property
    def n_columns(self) -> int:
        return sum(map(len, self.columns.values()))

    def span(self, sites: Iterable[Site]) -> range:
        """The columns of some neighbouring sites."""
        spans = [self.columns[site] for site in sites]
        return range(spans[0].start, spans[-1].stop)

    def pack(self, site: Site, value: Tensor) -> Float[Tensor, "batch n column d_model"]:
        if site.place == "pattern":
            value = torch.nn.functional.pad(value, (0, self.length - value.shape[-1])).flatten(-2)
        padded = torch.nn.functional.pad(value, (0, -value.shape[-1] % self.d_model))
        return padded.unflatten(-1, (-1, self.d_model))

    def unpack(self, site: Site, packed: Float[Tensor, "... column d_model"], first: int = 1) -> Tensor:
        """A site's value, from columns that start with the one numbered `first`."""
        span = self.columns[site]
        value = packed[..., span.start - first : span.stop - first, :].flatten(-2)[..., : self.widths[site]]
        return value.unflatten(-1, (-1, self.length)) if site.place == "pattern" else value
