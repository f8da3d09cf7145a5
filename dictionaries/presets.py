"""How much to train. Nothing here imports torch, so that `--help` can list it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    tokens: int
    held_out_tokens: int  # or a tenth of the training tokens, if that is less
    expansion: int  # features in a layer for each dimension of the residual
    context: int
    epochs: int
    batch: int
    learning_rate: float


PRESETS = {
    "quick": Preset(64_000, 4_000, 4, 64, epochs=3, batch=512, learning_rate=2e-3),
    "standard": Preset(350_000, 24_000, 4, 64, epochs=2, batch=512, learning_rate=2e-3),
    "full": Preset(30_000_000, 250_000, 16, 256, epochs=1, batch=4096, learning_rate=5e-4),
}
