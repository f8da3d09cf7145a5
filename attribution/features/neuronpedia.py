"""Fetching the labels of a graph's features from Neuronpedia. Nothing here imports torch."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from pydantic import BaseModel, TypeAdapter, ValidationError

from attribution.features.cards import stored_id
from attribution.inputs.defaults import NEURONPEDIA
from dictionaries.features.store import MOST_LABEL_CHARACTERS, FeatureStore, data_folder
from graphs import Graph
from graphs.graph import data_of
from graphs.schema.kinds import LEARNED
from graphs.schema.tables import relabelled, shown_units
from graphs.schema.tokens import printable

_BATCH = 512  # features in a request. The route takes 2,048
_SECONDS = 120
_PREFERRED = ("np_max-act-logits", "np_max-act")  # the kinds of explanation that its own graphs show first


class _Explanation(BaseModel):
    description: str | None = None
    typeName: str | None = None


class _Feature(BaseModel):
    layer: str
    index: int
    explanations: list[_Explanation] | None = None

    def label(self) -> str:
        by_kind = {one.typeName: one.description for one in reversed(self.explanations or ())}
        texts = [*map(by_kind.get, _PREFERRED), *(one.description for one in self.explanations or ())]
        words = next(filter(None, ((text or "").split() for text in texts)), [])
        return " ".join(words)[:MOST_LABEL_CHARACTERS]


def fetch_labels(graph: Graph, url: str = NEURONPEDIA) -> Graph:
    """The graph with Neuronpedia's labels on its features. Only their ids are sent, and not the prompt.

    The labels are also kept with the dictionaries, for later graphs. A feature that has a label there
    already, such as one of your own, keeps it and is not asked for.
    """
    data = data_of(graph)
    provenance = data.provenance
    if not url.startswith(("https://", "http://")):
        raise ValueError(f"{url!r} is no address of Neuronpedia: give one like {NEURONPEDIA}")
    if not provenance.neuronpedia:
        raise ValueError(
            "this graph's features are not known to be on Neuronpedia: trace with a sae_lens release that "
            "has dashboards there, such as gpt2-small-res-jb"
        )
    units = [unit for unit in sorted(shown_units(data.nodes, data.described_matrices)) if unit[0] in LEARNED]
    features = list(map(stored_id, units))
    # The dictionaries are not loaded, so each is taken to be as wide as the graph shows.
    widths = {feature.group: feature.number + 1 for feature in features}
    store = FeatureStore(data_folder("published", provenance.dictionaries_fingerprint), widths)
    ids = {group: provenance.neuronpedia.get(str(group), "") for group in widths}
    known = store.labels()
    wanted = [feature for feature in features if ids[feature.group] and feature not in known]
    for start in range(0, len(wanted), _BATCH):
        batch = {(ids[feature.group], feature.number): feature for feature in wanted[start : start + _BATCH]}
        found = _asked(url, list(batch))
        store.update_labels({feature: found[key] for key, feature in batch.items() if found.get(key)})

    known = store.labels()
    found_labels = {unit: printable(known[stored_id(unit)]) for unit in units if stored_id(unit) in known}
    if n_missing := len(units) - len(found_labels):
        warnings.warn(f"{url} has no label for {n_missing:,} of the {len(units):,} features", stacklevel=2)
    # Saving keeps the nodes that a file has, unless there is a new revision.
    revised = replace(provenance, revisions=[*provenance.revisions, "labelled from Neuronpedia"])
    return Graph(replace(relabelled(data, found_labels), provenance=revised))


def _asked(url: str, features: Sequence[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """The labels of features, each given by its dictionary's id and its number. Unknown ones are left out."""
    ids = {full.partition("/")[2]: full for full, _ in features}
    body = [
        {
            "modelId": full.partition("/")[0],
            "layer": full.partition("/")[2],
            "index": index,
            "maxActsToReturn": 1,
        }
        for full, index in features
    ]
    headers = {"Content-Type": "application/json", "User-Agent": "qktrace"}
    request = Request(f"{url.rstrip('/')}/api/features", json.dumps(body).encode(), headers)
    try:
        with urlopen(request, timeout=_SECONDS) as response:
            answered = TypeAdapter(list[_Feature]).validate_json(response.read())
    except (OSError, HTTPException) as error:
        is_limited = isinstance(error, HTTPError) and error.code == 429
        remedy = "wait a while and ask again" if is_limited else "check the address and the network"
        raise OSError(f"{url} gave no labels ({error}): {remedy}. Those fetched so far are kept") from None
    except ValidationError:
        raise ValueError(f"{url} does not answer as Neuronpedia does: check the address") from None
    return {(ids.get(feature.layer, ""), feature.index): feature.label() for feature in answered}
