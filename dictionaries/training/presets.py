"""How much to train. Nothing here imports torch, so that `--help` can list it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preset:
    tokens: int
    held_out_tokens: int  # or a tenth of the training tokens, if that is less
    expansion: int  # features in a layer for each dimension of the residual
    context: int
    epochs: int
    batch: int
    learning_rate: float
    decay: float  # see `Settings`


PRESETS = {
    "quick": Preset(50_000, 4_000, 3, 64, epochs=3, batch=512, learning_rate=2e-3, decay=1.5),
    "standard": Preset(270_000, 27_000, 8, 64, epochs=2, batch=512, learning_rate=2e-3, decay=2.0),
    "full": Preset(30_000_000, 250_000, 16, 256, epochs=1, batch=4096, learning_rate=5e-4, decay=0.0),
}

# Measuring a corpus's tokens takes time, which these make up for.
WITH_TOKEN_FEATURES = {
    "quick": replace(PRESETS["quick"], tokens=40_000, epochs=2, learning_rate=3e-3, decay=1.0),
    "standard": replace(PRESETS["standard"], tokens=240_000, held_out_tokens=12_000),
    "full": PRESETS["full"],
}

# A transcoder does not start near its target as an SAE does, so a short run needs larger steps.
FOR_TRANSCODERS = {
    "quick": replace(PRESETS["quick"], learning_rate=4e-3),
    "standard": replace(PRESETS["standard"], learning_rate=3e-3),
    "full": PRESETS["full"],
}
