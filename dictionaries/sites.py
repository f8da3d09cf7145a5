"""The places inside a block where a dictionary can read or write. Nothing here imports torch."""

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
LETTERS: dict[SublayerKind, str] = {"attention": "a", "mlp": "t"}  # in their features' names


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
