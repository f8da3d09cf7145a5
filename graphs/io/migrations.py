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
    4: (
        "nodes/twin_activation",
        "head_effects/twin_attention",
        "head_effects/by_attention",
        "twin_predictions/token",
        "twin_predictions/probability",
        "qk_twin",
        "qk_twin_writes",
        "task",
    ),
    5: (
        "features/destination_tokens",
        "features/destination_shares",
        "features/head_weights",
        "features/head_shares",
    ),
}
_N_KINDS = {1: 6, 2: 15, 3: 23, 4: 24}  # that a version's tables by kind have columns for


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
    added = {"key": np.full_like(nodes["index"], -1), "twin_activation": np.zeros_like(nodes["activation"])}
    heads = found["head_effects"]
    no_predictions = {name: column[:0] for name, column in found["predictions"].items()}
    return {
        "opened": np.empty((0, 5), np.int32),
        "writer_matrices": {},
        "twin_matrices": {},
        "twin_writer_matrices": {},
        **found,
        "twin_predictions": no_predictions | found.get("twin_predictions", {}),
        "head_effects": dict.fromkeys(("twin_attention", "by_attention"), np.zeros_like(heads["effect"]))
        | heads,
        "nodes": added | nodes | {"dropped_abs": np.pad(nodes["dropped_abs"], new_kinds)},
        "features": vars(FeatureTable.of(**features)),
        "effect_sizes": np.pad(found["effect_sizes"], new_kinds),
    }
