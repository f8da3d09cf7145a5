"""From scores to attention. Scores are before any soft cap, and -inf where a key is masked."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def capped(scores: Floats, cap: float | None) -> Floats:
    return scores if cap is None else np.where(np.isfinite(scores), cap * np.tanh(scores / cap), -np.inf)


def softmax(scores: Floats, cap: float | None, sink_logit: float | None = None) -> Floats:
    """Along the last axis. A learned sink takes its share, and no model with one has a cap."""
    if sink_logit is not None:
        return softmax(np.insert(scores, 0, sink_logit, axis=-1), cap)[..., 1:]
    scores = capped(scores, cap)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def log_weight_of_others(row: Floats, cap: float | None, keys: list[int]) -> float:
    """The one score that would take the attention of all keys but these."""
    return float(np.logaddexp.reduce(capped(np.delete(row, keys), cap), initial=-np.inf))


def attention_after(row: Floats, cap: float | None, keys: list[int], changes: Floats) -> Floats:
    """Case x key: the attention of `keys`, when each case adds its `changes` to their scores alone."""
    unchanged = log_weight_of_others(row, cap, keys)
    changed = capped(row[keys] + changes, cap)
    return softmax(np.column_stack([changed, np.full(len(changes), unchanged)]), None)[:, :-1]


def attention_gained(row: Floats, cap: float | None, keys: NDArray[np.integer], changes: Floats) -> Floats:
    """What each of `keys` gains when its change is added to its score, and no other score changes."""
    scores = capped(row, cap)
    total = np.logaddexp.reduce(scores)
    before = np.exp(scores[keys] - total)
    with np.errstate(divide="ignore"):  # a key may have all of the attention
        others = total + np.log1p(-before)
    return softmax(np.column_stack([capped(row[keys] + changes, cap), others]), None)[:, 0] - before
