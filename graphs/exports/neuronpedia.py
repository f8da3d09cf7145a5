"""The JSON that Neuronpedia's graph page takes.

Its scores know no biases or sink, and take an error for a leaf. So those nodes and the edges into errors are
left out, as they are from qktrace's own scores.
"""

import json
import re
import warnings
from typing import Any

import numpy as np

from graphs.analysis.influence import influence
from graphs.analysis.supernodes import records
from graphs.exports.neuronpedia_places import TokenPositions, places
from graphs.schema.kinds import ERRORS, KINDS, UNITS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName, Triple
from graphs.schema.records import Component
from graphs.schema.tables import GraphData
from graphs.schema.terms import TermMatrix

_MOST_BYTES = 100_000_000
_CONTRIBUTORS = 10
_MOST_PINS = 200
_NO_DASHBOARD = 10_000_000  # numbers from here on are past the width of any dictionary
_AS_TEXT = str.maketrans("<>", "\u2039\u203a")  # tooltips take HTML
# The page's types of node, by whether it is attention's and whether it is an error. It replaces the label of
# an `embedding` by its token, so a position's embedding is not given as one.
_TYPES = {
    (False, False): "cross layer transcoder",
    (False, True): "mlp reconstruction error",
    (True, False): "lorsa",
    (True, True): "lorsa error",
}
_DESCRIPTIONS = {
    "features": "Edges join residual-stream features of adjacent layers. Biases, the sink and edges into "
    "errors are left out. A node's QK terms are those of the head that loads most on its inputs from "
    "another position.",
    "transcoder": "Nodes are features of what each sublayer writes, or its heads where it has no dictionary. "
    "Each edge crosses at most one head. Edges into errors are left out.",
    "writes": "Nodes are the model's own heads, each from one key, its neurons and its MLPs. Edges are "
    "in the units of the output. A head's QK terms are between the writers of its query and of its key.",
}


def neuronpedia(data: GraphData, model_id: str | None = None, source_set: str | None = None) -> str:
    nodes = data.nodes
    edges = data.edges
    made = data.provenance
    place = places(made, model_id, source_set)
    describer = _Describer(data, place)
    is_output = np.arange(len(nodes)) < data.n_outputs
    listed = ~np.isin(nodes.kind, [Kind.BIAS, Kind.SINK])
    cumulative = _cumulative_influence(data)
    described = {
        i: describer.node(nodes.component(i)) | {"influence": cumulative[i]}
        for i in np.flatnonzero(listed & ~is_output).tolist()
    }
    top = max((int(node["layer"]) for node in described.values() if node["layer"] != "E"), default=0)
    if top == 0:
        raise ValueError(
            "Neuronpedia's page refuses a graph with no node above its layer 0: trace a later target, or "
            "export a page of qktrace's own (html)"
        )
    described = {i: _output(data, i, top + 1) for i in range(data.n_outputs)} | described
    ids = {str(nodes.name(i)): str(node["node_id"]) for i, node in described.items()}
    others: dict[str, Any] = {}

    def contributor(component: Component) -> str:
        if component.name not in ids:
            node = describer.node(component)
            # Some versions of the page show the bare id of a node that is not in the graph.
            node["node_id"] = f"{component.name} {node['clerp']}".replace(",", ";")
            ids[component.name] = node["node_id"]
            others[node["node_id"]] = node
        return ids[component.name]

    subgraph = _subgraph(data, ids)
    for row, matrix in _matrices(data).items():
        results: dict[str, Any] = {"head": matrix.head, "key_ctx_idx": matrix.key}
        for name, marginal in (("pair_wise", None), ("top_q_marginal", "query"), ("top_k_marginal", "key")):
            terms = matrix.terms(_CONTRIBUTORS, marginal=marginal)  # type: ignore[arg-type]
            results[f"{name}_contributors"] = [
                [*map(contributor, filter(None, (t.query, t.key))), t.value] for t in terms
            ]
        described[row]["qk_tracing_results"] = results

    linked = listed[edges.source] & (~np.isin(nodes.kind, ERRORS) | is_output)[edges.target]
    ends = zip(
        *(column[linked].tolist() for column in (edges.source, edges.target, edges.weight)), strict=True
    )
    prompt = b"".join(data.spellings[token] for token in data.token_ids).decode(errors="replace")
    words = re.findall(r"[a-z0-9]+", "".join(data.tokens[1:]).lower())[:5]
    description = _DESCRIPTIONS["transcoder" if made.sublayers else made.basis]
    if made.counterfactual:
        twin = "".join(data.twin_tokens[1:])
        description += f" Each edge is less that of the prompt {twin!r}. The QK terms are not."
    generator = {"name": "qktrace", "version": made.qktrace_version}
    sources = {
        "neuronpedia_source_set": place.source_set,
        "neuronpedia_lorsa_source_set": place.attention_source_set,
    }
    sources = {name: value for name, value in sources.items() if value}
    document = {
        "metadata": {
            "slug": "-".join([*words, made.request[:8]]),
            "scan": place.model_id,
            "prompt_tokens": [token.translate(_AS_TEXT) for token in data.tokens],
            "prompt": prompt,
            "schema_version": 1,
            "node_threshold": 1.0,
            "info": {"description": description, "generator": generator, **sources},
            **({"feature_details": sources} if sources else {}),
        },
        "qParams": subgraph,
        "nodes": list(described.values()),
        "links": [
            {"source": described[s]["node_id"], "target": described[t]["node_id"], "weight": w}
            for s, t, w in ends
        ],
        "qk_only_nodes": others,
    }
    if len(text := json.dumps(document, separators=(",", ":"), allow_nan=False)) > _MOST_BYTES:
        raise ValueError(
            f"the JSON takes {len(text) / 1e6:.0f} MB, and Neuronpedia's limit is 100: prune the graph"
        )
    return text


def _cumulative_influence(data: GraphData) -> list[float]:
    """Each node's share together with all stronger nodes', so lower is more important."""
    influences = influence(data)
    influences[: data.n_outputs] = 0
    order = np.argsort(-influences, kind="stable")
    influences[order] = (influences[order].cumsum() / (influences.sum() or 1.0)).clip(max=1)
    return influences.tolist()


def _subgraph(data: GraphData, ids: dict[str, str]) -> dict[str, Any]:
    """The page drops the members of a supernode that are not pinned."""
    pinned = [ids[name] for name in data.annotations.pinned if name in ids]
    supernodes = []
    n_left_out = 0
    for group in records(data, Lookup(data)):
        members = [ids[name] for name in group.nodes if name in ids]
        if len(with_members := list(dict.fromkeys([*pinned, *members]))) > _MOST_PINS:
            n_left_out += 1
        elif members:
            pinned = with_members
            supernodes.append([group.name.translate(_AS_TEXT), *members])
    if n_left_out:
        warnings.warn(
            f"{n_left_out} supernodes are left out, because Neuronpedia pins at most {_MOST_PINS} nodes",
            stacklevel=2,
        )
    return {"pinnedIds": pinned, "supernodes": supernodes, "linkType": "both"}


def _record(name: str, position: int, layer: int | str, kind: str, label: str) -> dict[str, Any]:
    return {
        "node_id": f"{name}_{position}",
        "jsNodeId": f"{name}-{position}",
        "layer": str(layer),
        "ctx_idx": position,
        "feature_type": kind,
        "clerp": label.translate(_AS_TEXT),
    }


class _Describer:
    """The page tells nodes apart by layer, number and position, so each gets a number that is its alone."""

    def __init__(self, data: GraphData, place: TokenPositions) -> None:
        self._data = data
        self._place = place
        self._numbers: dict[str, int] = {}

    def node(self, component: Component) -> dict[str, Any]:
        node = NodeName.parse(component.name)
        label = self._data.annotations.labels.get(component.name, component.label)
        if node.kind == Kind.TOKEN:
            token = self._data.token_ids[node.position]
            return _record(f"E_{token}", node.position, "E", "embedding", label) | {"feature": token}
        unplaced = component.name.partition("@")[0]
        unit = unplaced.partition(":")[2].replace("_", "")
        name = f"{node.layer}_{node.index if node.kind in (Kind.FEATURE, Kind.MLP_FEATURE) else unit}"
        layer = self._place.layer(node)
        number = node.index
        if not self._place.keeps_number(node):
            number = self._numbers.setdefault(unplaced, _NO_DASHBOARD + len(self._numbers))
        pairing = (layer + number) * (layer + number + 1) // 2 + number  # Cantor's
        record = _record(name, node.position, layer, _TYPES[_is_attention(node), node.kind in ERRORS], label)
        return (
            record
            | {"feature": pairing}
            | ({"activation": component.activation} if node.kind in UNITS else {})
        )


def _is_attention(node: NodeName) -> bool:
    return KINDS[node.kind].sublayer == "attention"


def _output(data: GraphData, i: int, layer: int) -> dict[str, Any]:
    """Any output stands as a logit, with the weight that influence starts from as its probability."""
    nodes = data.nodes
    weight = abs(float(data.output_weights[i]))
    index, name = (int(nodes.index[i]), nodes.label[i]) if nodes.kind[i] == Kind.LOGIT else (i, nodes.name(i))
    label = f"Output {name} (p={weight:.3f})"
    record = _record(f"{data.provenance.n_layers + 1}_{index}", int(nodes.position[i]), layer, "logit", label)
    return record | {"feature": index, "token_prob": weight, "is_target_logit": i == 0, "influence": None}


def _matrices(data: GraphData) -> dict[int, TermMatrix]:
    """By target node: of the stored matrices, that of the head and key with most loading on its inputs."""
    nodes = data.nodes
    edges = data.edges
    best = dict[int, tuple[float, Triple]]()
    cells = (nodes.block[edges.target], nodes.position[edges.target], nodes.position[edges.source])
    for triple in data.matrices:
        (layer, head), query, key = triple
        rows = np.flatnonzero((cells[0] == layer) & (cells[1] == query) & (cells[2] == key) & (key != query))
        sizes = np.bincount(edges.target[rows], np.abs(edges.heads[rows, head]))
        for row in np.flatnonzero(sizes).tolist():
            best[row] = max(best.get(row, (0.0, triple)), (float(sizes[row]), triple))
    return {row: data.matrices[triple] for row, (_, triple) in best.items()}
