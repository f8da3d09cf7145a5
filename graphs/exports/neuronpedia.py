"""The JSON that Neuronpedia's graph page takes.

Its scores know no biases or sink, and take an error for a leaf. So those nodes and the edges into errors are
left out, as they are from qktrace's own scores.
"""

import json
import re
from pathlib import PurePath
from typing import Any

import numpy as np

from graphs.analysis.influence import influence
from graphs.analysis.supernodes import records
from graphs.schema.kinds import ERRORS, KINDS, UNITS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName, Triple
from graphs.schema.records import Component
from graphs.schema.tables import GraphData
from graphs.schema.terms import TermMatrix

_MOST_BYTES = 100_000_000
_CONTRIBUTORS = 10
_DESCRIPTIONS = {
    "features": "Edges join residual-stream features of adjacent layers. Biases, the sink and edges into "
    "errors are left out. A node's QK terms are those of the head that loads most on its inputs from "
    "another position.",
    "transcoder": "Nodes are features of what each sublayer writes, or its heads where it has no dictionary. "
    "Each edge crosses at most one head. Edges into errors are left out.",
    "writes": "Nodes are the model's own heads, each from one key, its neurons and its MLPs. Edges are "
    "in the units of the output. A head's QK terms are between the writers of its query and of its key.",
}


def neuronpedia(data: GraphData) -> str:
    labels = data.annotations.labels
    nodes = data.nodes
    edges = data.edges
    made = data.provenance
    is_output = np.arange(len(nodes)) < data.n_outputs
    listed = ~np.isin(nodes.kind, [Kind.BIAS, Kind.SINK])
    cumulative = _cumulative_influence(data)
    described = {
        i: _output(data, i)
        if is_output[i]
        else _node(data, nodes.component(i), labels) | {"influence": cumulative[i]}
        for i in np.flatnonzero(listed).tolist()
    }
    ids = {str(nodes.name(i)): str(node["node_id"]) for i, node in described.items()}
    others: dict[str, Any] = {}

    def contributor(component: Component) -> str:
        if component.name not in ids:
            node = _node(data, component, labels)
            ids[component.name] = node["node_id"]
            others[node["node_id"]] = node
        return ids[component.name]

    pinned = [ids[name] for name in data.annotations.pinned if name in ids]
    supernodes = [
        [group.name, *(ids[name] for name in group.nodes if name in ids)]
        for group in records(data, Lookup(data))
    ]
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
    document = {
        "metadata": {
            "slug": "-".join([*words, made.request[:8]]),
            "scan": {"gpt2": "gpt2-small"}.get(model := PurePath(made.model).name.lower(), model),
            "prompt_tokens": data.tokens,
            "prompt": prompt,
            "schema_version": 1,
            "node_threshold": 1.0,
            "info": {"description": description, "generator": generator},
        },
        "qParams": {
            "pinnedIds": pinned,
            "supernodes": [group for group in supernodes if group[1:]],
            "linkType": "both",
        },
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


def _described(layer: int | str, index: int | str, position: int, kind: str, clerp: str) -> dict[str, Any]:
    name = f"{layer}_{index}"
    ids = {"node_id": f"{name}_{position}", "jsNodeId": f"{name}-{position}"}
    return {
        **ids,
        "feature": None,
        "layer": str(layer),
        "ctx_idx": position,
        "feature_type": kind,
        "clerp": clerp,
    }


def _node(data: GraphData, component: Component, labels: dict[str, str]) -> dict[str, Any]:
    node = NodeName.parse(component.name)
    label = labels.get(component.name, component.label)
    layer = node.layer
    position = node.position
    if node.kind in (Kind.FEATURE, Kind.MLP_FEATURE):
        pairing = (layer + node.index) * (layer + node.index + 1) // 2 + node.index
        numbers = {"feature": pairing, "activation": component.activation}
        return _described(layer, node.index, position, "cross layer transcoder", label) | numbers
    # These get no feature number, for which the page would show some transcoder's card.
    if node.kind in UNITS:
        unit = component.name.partition(":")[2].partition("@")[0].replace("_", "")
        kind = "lorsa" if KINDS[node.kind].sublayer == "attention" else "cross layer transcoder"
        return _described(layer, unit, position, kind, label) | {"activation": component.activation}
    if node.kind == Kind.TOKEN:
        token = data.token_ids[position]
        return _described("E", token, position, "embedding", label) | {"feature": token}
    word = node.kind.word.replace("_", "")
    if node.depth == 0:
        return _described("E", word, position, "embedding", label)
    return _described(layer, word, position, "mlp reconstruction error", label)


def _output(data: GraphData, i: int) -> dict[str, Any]:
    """Any output stands as a logit, with the weight that influence starts from as its probability."""
    nodes = data.nodes
    weight = abs(float(data.output_weights[i]))
    index, name = (int(nodes.index[i]), nodes.label[i]) if nodes.kind[i] == Kind.LOGIT else (i, nodes.name(i))
    place = data.provenance.n_layers + 1, index, int(nodes.position[i])
    extra = {"feature": index, "token_prob": weight, "is_target_logit": i == 0, "influence": None}
    return _described(*place, "logit", f"Output {name} (p={weight:.3f})") | extra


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
