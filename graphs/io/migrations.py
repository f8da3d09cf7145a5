"""Bringing what an older format version holds up to the present one."""

from typing import Any

import numpy as np

from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind

_ADDED_IN = {
    2: (
        "nodes/key",
        "features/kind",
        "features/driving_tokens",
        "features/driving_scores",
        "features/driving_prominence",
        "features/promoted_prominence",
        "opened",
        "qk_writes",
    ),
    3: (
        "features/related_tokens",
        "features/related_values",
        "features/label_kind",
        "features/label_tokens",
        "features/label_numbers",
        "features/label_score",
        "features/label_passed",
    ),
}
_N_KINDS = {1: 6, 2: 15}  # that a version's tables by kind have columns for


def absent_from(version: int) -> set[str]:
    """The datasets and groups that later versions added."""
    return {name for later, names in _ADDED_IN.items() if later > version for name in names}


def migrated(found: dict[str, Any], version: int) -> dict[str, Any]:
    """Adds what that version lacks to a graph's fields, whose tables are given as columns."""
    if version not in _N_KINDS:
        return found
    nodes = found["nodes"]
    features: dict[str, Any] = {"kind": Kind.FEATURE} | found["features"]
    if not len(features["index"]):  # the columns of an empty table had one axis, whatever they are for
        features = {"kind": Kind.FEATURE, "index": features["index"]}
    new_kinds = [(0, 0), (0, len(Kind) - _N_KINDS[version])]
    no_keys = {"key": np.full_like(nodes["index"], -1)}
    return {
        "opened": np.empty((0, 5), np.int32),
        "writer_matrices": {},
        **found,
        "nodes": no_keys | nodes | {"dropped_abs": np.pad(nodes["dropped_abs"], new_kinds)},
        "features": vars(FeatureTable.of(**features)),
        "effect_sizes": np.pad(found["effect_sizes"], new_kinds),
    }
