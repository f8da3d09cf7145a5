"""Bringing what an older format version holds up to the present one."""

from typing import Any

import numpy as np

from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.tables import Floats

ADDED_IN_2 = (
    "nodes/key",
    "features/kind",
    "features/driving_tokens",
    "features/driving_scores",
    "features/driving_prominence",
    "features/promoted_prominence",
    "opened",
    "qk_writes",
)


def from_version_1(found: dict[str, Any]) -> dict[str, Any]:
    """Adds to a graph's fields, with its tables as columns, what version 2 has for heads and neurons."""
    nodes = found["nodes"]
    added = {"key": np.full_like(nodes["index"], -1), "dropped_abs": _for_every_kind(nodes["dropped_abs"])}
    return found | {
        "nodes": nodes | added,
        "features": vars(FeatureTable.of_features(**found["features"])),
        "effect_sizes": _for_every_kind(found["effect_sizes"]),
        "opened": np.empty((0, 5), np.int32),
        "writer_matrices": {},
    }


def _for_every_kind(by_kind: Floats) -> Floats:
    """Version 1 has a column for each of the first six kinds."""
    return np.pad(by_kind, [(0, 0), (0, len(Kind) - 6)])
