"""The sites in a model where a dictionary can read or write. Nothing here imports torch."""

from typing import Literal, NamedTuple

SublayerKind = Literal["attention", "mlp"]
Place = Literal[
    "stream",  # the residual stream that the sublayer reads, before its norm
    "normalised",  # that stream after the norm, without the norm's gain and bias
    "normed",  # with them: what the sublayer's first matrices take
    "pattern",  # the attention of each head to each key
    "z",  # the heads' mixes of values, end to end, before `W_O`
    "unbiased z",  # the same less the value bias, which TransformerLens can move into the output's
    "raw",  # the output of `W_O` or `W_out`, before any post-norm
    "write",  # what is added to the stream
]
INPUTS: dict[Place, str] = {
    "stream": "before the norm",
    "normalised": "after the norm, without its gain",
    "normed": "after the norm and its gain",
}


class Sublayer(NamedTuple):
    """They sort in the order in which they write."""

    block: int
    kind: SublayerKind

    def __str__(self) -> str:
        return f"{'MLP' if self.kind == 'mlp' else self.kind} {self.block}"

    @property
    def depth(self) -> int:
        """Of the stream just after it has written."""
        return 2 * self.block + 1 + (self.kind == "mlp")


class Site(NamedTuple):
    sublayer: Sublayer
    place: Place

    @classmethod
    def residual(cls, layer: int) -> "Site":
        """`x_layer`, which is what that block's attention reads. `x_L` is the last block's output."""
        return cls(Sublayer(layer, "attention"), "stream")

    @property
    def block(self) -> int:
        """For `x_l` that is `l`."""
        return self.sublayer.block

    @property
    def is_residual(self) -> bool:
        return self == Site.residual(self.block)

    def __str__(self) -> str:
        return f"layer {self.block}" if self.is_residual else str(self.sublayer)


def residual_sites(n_layers: int) -> list[Site]:
    """`x_1..x_L`. The embeddings need no dictionary."""
    return [Site.residual(layer) for layer in range(1, n_layers + 1)]
