"""Finding what a saved graph was traced with, and checking that it is still the same."""

import hashlib
import importlib.metadata
import math
import warnings
from functools import cache

from attribution.engine.forward import ForwardPass
from attribution.models.model import Model
from dictionaries.attached import Attached
from dictionaries.storage.manifest import at_revision, changed_setting, same_weights
from graphs import Graph, Provenance
from graphs.schema.tokens import quote

_RERUN_TOLERANCE = 0.1  # loose enough for Pythia's rounding on another device


@cache
def version() -> str:
    return importlib.metadata.version("qktrace")


def computation_key(model: Model, dictionaries: Attached | None, *settings: object) -> str:
    """A hash of all that decides a result: the weights, the config, the tokens, the dictionaries and these.

    A result is reused only for the same key. Each of the `settings` must show whole in its `repr`.
    """
    used = dictionaries_key(dictionaries)
    return hashlib.sha256(ascii((version(), model.identity, used, settings)).encode()).hexdigest()[:32]


def dictionaries_key(dictionaries: Attached | None) -> tuple[object, ...] | None:
    if dictionaries is None:
        return None
    stamps = (member.stamp for member in dictionaries.members if member.stamp)
    return dictionaries.fingerprint, dictionaries.token_features, dictionaries.dtype, *stamps


def fingerprint_of(dictionaries: Attached | None) -> str:
    return "" if dictionaries is None else dictionaries.fingerprint


def dictionaries_of(provenance: Provenance) -> str | None:
    """The folder or the release of a graph's dictionaries, if it has any."""
    if not provenance.dictionaries_fingerprint:
        return None
    from dictionaries.published.locating import can_exist, names_in  # which imports sae_lens

    if not provenance.dictionaries:
        raise ValueError("the graph was traced with SAE objects: pass them again as dictionaries=")
    if not all(map(can_exist, names_in(provenance.dictionaries))):
        raise FileNotFoundError(
            f"the graph's dictionaries are no longer at {provenance.dictionaries}: say where they are "
            "(--dictionaries)"
        )
    return provenance.dictionaries


def check_predictions(graph: Graph, forward: ForwardPass) -> None:
    """Refuses a pass that predicts otherwise than a graph from a release whose hashes covered no config."""
    for before in () if graph.provenance.model_settings else graph.predictions:
        now = float(forward.probabilities(graph.provenance.position)[before.token_id])
        if not math.isclose(now, before.probability, rel_tol=_RERUN_TOLERANCE, abs_tol=1e-4):
            raise ValueError(
                f"the model now gives {quote(before.token)} a probability of {now:.3g}, and the graph "
                f"has {before.probability:.3g}: use the model as it was, or trace the prompt again"
            )


def check_traced_with(provenance: Provenance, model: Model, dictionaries: Attached | None) -> None:
    """Refuses a graph of other dictionaries, or of another model."""
    theirs = provenance.dictionaries_fingerprint
    ours = fingerprint_of(dictionaries)
    if theirs != ours:
        had, has = (f"dictionaries {text}" if text else "no dictionaries" for text in (theirs, ours))
        raise ValueError(
            f"the graph was traced with {had}, and here there are {has}, so the components are others: use "
            "the graph's own, or trace the prompt again"
        )
    if dictionaries is not None and provenance.dictionaries_dtype != dictionaries.dtype:
        warnings.warn(
            f"the graph's dictionaries were held in {provenance.dictionaries_dtype}, and these are in "
            f"{dictionaries.dtype}, so other features may be active: load them as they were "
            "(dictionaries_dtype), or trace the prompt again",
            stacklevel=2,
        )
    if provenance.token_features != ("" if dictionaries is None else dictionaries.token_features):
        had, remedy = ("with", "ask for them") if provenance.token_features else ("without", "leave them out")
        raise ValueError(
            f"the graph was traced {had} token features, so its components are others: {remedy} "
            "(token_features), or trace the prompt again"
        )
    other = changed_setting(provenance.model_settings, model.settings)
    if other := other if _is_its_model(provenance, model, dictionaries) else "weights":
        name = at_revision(model.name or "this model", model.revision)
        had = f", at revision {provenance.model_revision} (--revision)" if provenance.model_revision else ""
        raise ValueError(
            f"the graph was traced with other {other} than those of {name}: give the model as it was traced, "
            f"with any edits (--model, model=){had}, or trace the prompt again"
        )


def _is_its_model(provenance: Provenance, model: Model, dictionaries: Attached | None) -> bool:
    if provenance.model_weights:
        return same_weights(provenance.model_weights, model.weights)
    fingerprints = set(model.sampled_fingerprints)
    if dictionaries and dictionaries.manifest and not dictionaries.match.other_weights:
        fingerprints.add(dictionaries.manifest.model.fingerprint)  # the model may be a float16 copy of that
    return provenance.model_fingerprint in fingerprints
