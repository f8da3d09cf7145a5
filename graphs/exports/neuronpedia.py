"""The JSON that Neuronpedia's graph page takes.

Its scores know no biases or sink, and take an error for a leaf. So those nodes and the edges into errors are
left out, as they are from qktrace's own scores.

The page has a row for the embeddings, one for each block and one for the logits. It draws a node of layer `l`
in row `l + 1`, or for `gpt2-small` in row `l`, and puts the logits one layer above the highest node. It takes
a feature's dashboard from the source `{layer}-{source set}`.
"""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from graphs.analysis.influence import influence
from graphs.analysis.supernodes import records
from graphs.schema.components import Component
from graphs.schema.kinds import ERRORS, KINDS, LEARNED, UNITS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName, Triple
from graphs.schema.tables import GraphData, Provenance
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
_ID = re.compile(r"[A-Za-z0-9_.-]+")
# From a name on Hugging Face, in lower case. Any other name is the same there.
_MODEL_IDS = (
    (r"gpt2", "gpt2-small"),
    (r"(gemma-3-\d+b)-pt", r"\1"),
    (r"(?:meta-)?llama-(3(?:\.\d)?-\d+b)(-instruct)?", r"llama\1\2"),
    (r"((?:llama3|qwen2\.5).*)-instruct", r"\1-it"),
)
# For these the page shows the dashboards of a default set, where a graph names none.
_WITH_DEFAULT_SOURCES = ("gemma-2-2b", "gemma-3-4b-it", "gemma-3-27b-it", "qwen3-1.7b", "qwen3-4b")
_DESCRIPTIONS = {
    "features": "Edges join residual-stream features of adjacent layers. Biases, the sink and edges into "
    "errors are left out. A node's QK terms are those of the head that loads most on its inputs from "
    "another position.",
    "transcoder": "Nodes are features of what each sublayer writes, or its heads where it has no dictionary. "
    "Each edge crosses at most one head. Edges into errors are left out.",
    "writes": "Nodes are the model's own heads, each from one key, its neurons and its MLPs. Edges are "
    "in the units of the output. A head's QK terms are between the writers of its query and of its key.",
}


@dataclass(frozen=True)
class _Layout:
    model_id: str
    source_set: str | None  # of the residual stream's features, or the MLPs'
    attention_source_set: str | None
    shift: int  # from the row where a node belongs to the layer that the page is told
    unlisted: frozenset[int] = frozenset()  # the depths whose dictionaries are not of those sets

    def layer(self, node: NodeName) -> int:
        """The embeddings are in row 0, and what block `b` writes or puts out is in row `b + 1`."""
        return max(0, (node.depth + 1) // 2 + self.shift)

    def keeps_number(self, node: NodeName) -> bool:
        """Whether its own number would bring up its own dashboard, or else none."""
        if node.kind not in LEARNED or node.depth in self.unlisted:
            return False
        if self.attention_source_set if node.kind == Kind.ATTN_FEATURE else self.source_set:
            return True
        return not (self.source_set or self.attention_source_set or self.model_id in _WITH_DEFAULT_SOURCES)


def _layout(provenance: Provenance, model_id: str | None, source_set: str | None) -> _Layout:
    """What is not given comes from the ids of published dictionaries, or from the model's name."""
    for what, given in (("model id", model_id), ("source set", source_set)):
        if given is not None and not _ID.fullmatch(given):
            raise ValueError(f"{given!r} is no {what} of Neuronpedia's: use letters, digits, _, . and -")
    models = {full.partition("/")[0] for full in provenance.neuronpedia.values()}
    model_id = model_id or min(models, default=None) or _model_id(provenance.model)
    shift = 0 if model_id == "gpt2-small" else -1

    sets: dict[bool, set[str]] = {False: set(), True: set()}  # by whether they are attention's
    shifts = set()
    possible = (NodeName(kind, layer) for kind in LEARNED for layer in range(provenance.n_layers + 1))
    ids = {
        node: provenance.neuronpedia[node.dictionary]
        for node in possible
        if node.dictionary in provenance.neuronpedia
    }
    for node, full in ids.items():
        number, _, name = full.partition("/")[2].partition("-")
        sets[node.kind == Kind.ATTN_FEATURE].add(name)
        shifts.add(int(number) - (node.depth + 1) // 2 if number.isdecimal() else 1)
    # A row may move down to meet its source's number. Moved up, the logits would fall off the page.
    if (
        len(shifts) > 1
        or max(shifts, default=shift) > shift
        or any(len(named) > 1 for named in sets.values())
    ):
        warnings.warn(
            "Neuronpedia's page cannot show these dictionaries' dashboards, because they are not one source "
            "set that is numbered as its rows are. The features keep their labels",
            stacklevel=2,
        )
        return _Layout(model_id, source_set, None, shift)
    if not shifts:  # only its name says whether a set is numbered by the block before a layer
        return _Layout(model_id, source_set, None, -1 if "post" in (source_set or "") else shift)
    listed = {node.depth for node in ids}
    unlisted = frozenset(range(2 * provenance.n_layers + 1)) - listed
    source_set = source_set or min(sets[False], default=None)
    return _Layout(model_id, source_set, min(sets[True], default=None), shifts.pop(), unlisted)


def _model_id(model: str) -> str:
    name = PurePath(model).name.lower()
    for pattern, replacement in _MODEL_IDS:
        name = re.sub(f"^{pattern}$", replacement, name)
    return "-".join(_ID.findall(name)) or "model"


def neuronpedia(data: GraphData, model_id: str | None = None, source_set: str | None = None) -> str:
    nodes = data.nodes
    edges = data.edges
    provenance = data.provenance
    layout = _layout(provenance, model_id, source_set)
    describer = _Describer(data, layout)
    is_output = np.arange(len(nodes)) < data.n_outputs
    listed = ~np.isin(nodes.kind, [Kind.BIAS, Kind.SINK])
    cumulative = _cumulative_influence(data)
    described = {
        i: describer.node(data.component(i)) | {"influence": cumulative[i]}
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
    words = re.findall(r"[a-z0-9]+", "".join(data.tokens[data.extent.first_position :]).lower())[:5]
    description = _DESCRIPTIONS["transcoder" if provenance.sublayers else provenance.basis]
    if provenance.counterfactual:
        twin = "".join(data.twin_tokens[data.extent.first_position :])
        description += f" Each edge is less that of the prompt {twin!r}. The QK terms are not."
    generator = {"name": "qktrace", "version": provenance.qktrace_version}
    sources = {
        "neuronpedia_source_set": layout.source_set,
        "neuronpedia_lorsa_source_set": layout.attention_source_set,
    }
    sources = {name: value for name, value in sources.items() if value}
    document = {
        "metadata": {
            "slug": "-".join([*words, provenance.request[:8]]),
            "scan": layout.model_id,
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

    def __init__(self, data: GraphData, layout: _Layout) -> None:
        self._data = data
        self._layout = layout
        self._numbers: dict[str, int] = {}

    def node(self, component: Component) -> dict[str, Any]:
        node = component.node
        label = self._data.annotations.labels.get(component.name, component.label)
        if node.kind == Kind.TOKEN:
            token = self._data.token_ids[node.position]
            return _record(f"E_{token}", node.position, "E", "embedding", label) | {"feature": token}
        unit = node.in_layer.replace("_", "")
        name = f"{node.layer}_{node.index if node.kind in (Kind.FEATURE, Kind.MLP_FEATURE) else unit}"
        layer = self._layout.layer(node)
        number = node.index
        if not self._layout.keeps_number(node):
            number = self._numbers.setdefault(node.unit, _NO_DASHBOARD + len(self._numbers))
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
    output = data.component(i)
    index, name = (output.node.index, output.label) if output.node.kind == Kind.LOGIT else (i, output.name)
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
