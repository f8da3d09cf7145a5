"""The places in a sublayer where dictionaries read and write: their values, and their ways to the stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.runner import ActivationEdit, KVCache, Stream, run
from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.block import Block, BlockPass
from attribution.models.sublayers.feedforward import Feedforward, MlpPass
from attribution.models.sublayers.norm import NO_NORM
from attribution.models.transformer import Transformer
from dictionaries.sites import Place, Site, SublayerKind

OF_HEADS: tuple[Place, ...] = ("z", "unbiased z")


def module_of(block: Block, kind: SublayerKind) -> Attention | Feedforward:
    return block.attention if kind == "attention" else block.mlp


def written(module: Attention | Feedforward, place: Place, vectors: Float[Tensor, "... width"]) -> Tensor:
    """What vectors at an output place add to the stream, but for a post-norm's denominator."""
    if place in OF_HEADS:
        assert isinstance(module, Attention)
        vectors = module.output.linear(vectors)
    return vectors if place == "write" else module.post_norm.linear(vectors)


def write_from(module: Attention | Feedforward, place: Place, value: Float[Tensor, "... width"]) -> Tensor:
    """What the real sublayer writes if it has that value at an output place."""
    return value if place == "write" else module.post_norm(_raw_from(module, place, value))


def _raw_from(module: Attention | Feedforward, place: Place, value: Tensor) -> Tensor:
    if place not in OF_HEADS:
        return value
    assert isinstance(module, Attention)
    return module.output(value + module.value_at_zero.flatten() * (place == "unbiased z"))


@dataclass(frozen=True)
class SublayerPass:
    """One sublayer on one input, whichever kind it is."""

    module: Attention | Feedforward
    at: AttentionPass | MlpPass

    @classmethod
    def of(cls, block: Block, done: BlockPass, kind: SublayerKind) -> "SublayerPass":
        return cls(module_of(block, kind), done.attention if kind == "attention" else done.mlp)

    def on(self, x: Float[Tensor, "... position d_model"]) -> "SublayerPass":
        """The same sublayer on another whole sequence."""
        module = self.module
        if isinstance(module, Feedforward):
            return SublayerPass(module, module.forward(x))
        heads = module.head_inputs(x, torch.arange(x.shape[-2], device=x.device), x.shape[-2])
        return SublayerPass(module, module.forward(x, heads, module.mix(heads)))

    def value(self, place: Place) -> Tensor:
        """After the pass's own axes comes the place's width, or for a pattern the head and the key."""
        module = self.module
        at = self.at
        match place:
            case "stream":
                return at.input
            case "normalised":
                return module.norm.centre(at.input) / module.norm.denominator(at.input)
            case "normed":
                return module.norm(at.input)
            case "raw" | "write":
                return at.raw if place == "raw" else at.write
        assert isinstance(module, Attention) and isinstance(at, AttentionPass)
        if place == "pattern":
            return module.pattern(at.heads).transpose(-2, -3)
        return (at.z - module.value_at_zero * (place == "unbiased z")).flatten(-2)

    def denominators(self, place: Place) -> Float[Tensor, "... 1"] | None:
        """What a frozen post-norm divides the `written` vectors of that place by, if there is one."""
        post_norm = self.module.post_norm
        return None if place == "write" or post_norm is NO_NORM else post_norm.denominator(self.at.raw)

    def constant(self, place: Place, like: Float[Tensor, "... width"]) -> Float[Tensor, "d_model"]:
        """What is written if an output place is zero, but for a post-norm's denominator."""
        raw = _raw_from(self.module, place, like.new_zeros(like.shape[-1]))
        return raw if place == "write" else self.module.post_norm.linear(raw)


def read_sites(
    transformer: Transformer, cache: KVCache, sites: Sequence[Site], tokens: Int[Tensor, "batch n"]
) -> dict[Site, Float[Tensor, "batch n *width"]]:
    """The sites' values at the next tokens of some sequences, whose earlier ones are in the cache."""
    values = {}

    def record(layer: int, done: BlockPass) -> None:
        for site in (site for site in sites if site.block == layer):
            values[site] = SublayerPass.of(transformer.blocks[layer], done, site.sublayer.kind).value(
                site.place
            )

    last, _ = run(transformer, tokens, record=record, prefix=cache, length=cache.capacity)
    return values | {site: last for site in sites if site.block == len(transformer.blocks)}


@dataclass(frozen=True)
class Splice(ActivationEdit):
    """Gives a residual, or an output place of a sublayer, this value at every position after the sink."""

    transformer: Transformer
    site: Site
    value: Float[Tensor, "batch n-1 width"]

    def stream(self, layer: int, x: Stream) -> Stream:
        return torch.cat([x[:, :1], self.value], dim=1) if self.site == Site.residual(layer) else x

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        if self.site.is_residual or depth != self.site.sublayer.depth:
            return write
        module = module_of(self.transformer.blocks[self.site.block], self.site.sublayer.kind)
        return torch.cat([write[:, :1], write_from(module, self.site.place, self.value)], dim=1)
