"""What every kind of dictionary is to the rest of qktrace. It needs no sae_lens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.features.store import FeatureGroup
from dictionaries.sites import Place, Site, Sublayer

_SINK_LENGTH = 5.0  # times the median
ENCODED_CELLS = 2**21  # positions x features at a time: activations come dense
_LEAST_ROWS = 64  # so that a very wide encoder is not read again for every few positions

# The position, the feature and the activation of each that fires, in that order.
Firing = tuple[Int[Tensor, "active"], Int[Tensor, "active"], Float[Tensor, "active"]]


def centre(x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    return x - x.mean(-1, keepdim=True)


def sink_sized(residuals: Iterable[Float[Tensor, "... position d_model"]]) -> Bool[Tensor, "... position"]:
    """The positions that are far longer than the others in some layer, as a token is that became a sink."""
    lengths = torch.stack([x.norm(dim=-1) for x in residuals])
    relative = (lengths / lengths.median(-1, keepdim=True).values).amax(0)
    return relative > _SINK_LENGTH * relative.median(-1, keepdim=True).values


def visible(site: Site, centred: bool, x: Float[Tensor, "n d_out"]) -> Float[Tensor, "n d_out"]:
    """A site's value or an error of it, less any mean over d_model that a `centred` model cannot see."""
    return centre(x) if centred and site.place in ("stream", "raw", "write") else x


@dataclass(frozen=True)
class HeadMix:
    """What makes a transcoder a multi-token one."""

    weights: Float[Tensor, "width head"]
    k: int  # features fire at a source


@dataclass(frozen=True, eq=False)
class Dictionary(ABC):
    """The features that are born at one site: they read its `input`, and reconstruct its `output`.

    `output ~ scale(x) * encode(x) @ decoder(all, layer) + bias(x)`, plus what older features write there.
    An SAE reads what it reconstructs, and a transcoder reads its sublayer's input. A crosscoder is one of
    these for each layer. `x` is the input as the model has it: a dictionary does its own centring.
    """

    name: str  # of its file or its object, for messages
    sublayer: Sublayer
    reads: Place
    writes: Place
    _: KW_ONLY
    l0: float | None = None  # how many of its features to expect at a position, if that is known
    neuronpedia_id: str | None = None  # such as gemma-2-2b/5-gemmascope-res-16k
    stamp: str = ""  # which changes with its files, if the fingerprint covers only some of their weights

    @property
    def input(self) -> Site:
        return Site(self.sublayer, self.reads)

    @property
    def output(self) -> Site:
        return Site(self.sublayer, self.writes)

    @property
    def layer(self) -> int:
        """The `l` of its `x_l`, or its sublayer's block."""
        return self.sublayer.block

    @property
    def group(self) -> FeatureGroup:
        """Under which a store has its features."""
        return FeatureGroup.of(self.output)

    @property
    def sites(self) -> list[Site]:
        """All that splitting its output takes."""
        pattern = [] if self.mix is None else [Site(self.sublayer, "pattern")]
        return list(dict.fromkeys([self.input, self.output, *pattern]))

    @property
    def description(self) -> str:
        if self.output.is_residual:
            return "crosscoder" if len(self.reach) > 1 else "SAE"
        if self.reads == self.writes:
            return "attention SAE" if self.sublayer.kind == "attention" else "MLP SAE"
        if self.mix is not None:
            return "multi-token transcoder"
        return "cross-layer transcoder" if len(self.reach) > 1 else "transcoder"

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def reach(self) -> range:
        """The layers, or the blocks, that it has decoders for. The first is its own."""
        return range(self.layer, self.layer + 1)

    @property
    def has_encoder(self) -> bool:
        """Whether a pre-activation is linear in `x`, as `encoder` needs."""
        return False

    @property
    def mix(self) -> HeadMix | None:
        return None

    @abstractmethod
    def encode(self, x: Float[Tensor, "n d_in"]) -> Float[Tensor, "n width"]: ...

    def firing(self, x: Float[Tensor, "n d_in"]) -> Firing:
        """What `encode` gives other than zero, with no more than a piece of it held at once."""
        step, pieces = max(_LEAST_ROWS, ENCODED_CELLS // self.width), []
        for first in range(0, max(len(x), 1), step):
            dense = self.encode(x[first : first + step])
            position, feature = dense.nonzero(as_tuple=True)
            pieces.append((position + first, feature, dense[position, feature]))
        position, feature, activation = map(torch.cat, zip(*pieces, strict=True))
        return position, feature, activation

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_in"]
    ) -> tuple[Float[Tensor, "n d_in"], Float[Tensor, "n"]]:
        """Rows and offsets with `pre_activation = row . x + offset`, any normalisation frozen at `x`."""
        raise ValueError(f"{self.name} has no linear encoder to read by: use the decoder reading")

    @abstractmethod
    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_out"]: ...

    @abstractmethod
    def bias(self, x: Float[Tensor, "n d_in"]) -> Float[Tensor, "1_or_n d_out"]: ...

    def scale(self, x: Float[Tensor, "n d_in"]) -> Float[Tensor, "n"] | None:
        """Only for an SAE that normalises each token."""
        return None

    def skip_matrix(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "d_in d_out"] | None:
        """That of a transcoder's skip term, if it has one, with the type and the device of `x`."""
        return None

    def written_below(self, layer: int, features: Int[Tensor, "..."]) -> Float[Tensor, "... d_out"]:
        """All that a unit of each feature has written when it reaches `x_layer`, or else at its own site."""
        blocks = self.reach[: max(1, layer - self.layer)]
        first, *later = (self.decoder(features, block) for block in blocks)
        return sum(later, first)

    def final_direction(self, features: Int[Tensor, "n"]) -> Float[Tensor, "n d_out"]:
        """What stands for each feature when the logits read it."""
        return self.written_below(self.reach.stop, features)

    def placed(self, device: torch.device, dtype: torch.dtype, centres: bool) -> Self:
        """Ready for a model on that device, in that precision, whose norms centre or do not."""
        return self
