"""A task's edges as the circuit track of MIB reads them, with EAP-IG's `Graph.from_json`."""

import json

from graphs.analysis.edge_circuits import RankedEdges
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.tables import GraphData
from graphs.schema.wiring import LOGITS

_NAMES = {
    Kind.TOKEN: "input",
    Kind.HEAD: "a{0.layer}.h{0.index}",
    Kind.MLP: "m{0.layer}",
    Kind.METRIC: "logits",
}


def _name(end: NodeName) -> str:
    return _NAMES[end.kind].format(end)


def mib(data: GraphData) -> str:
    if data.task is None:
        raise ValueError(
            "MIB takes a task's edges, and this is one prompt's graph: run `qktrace task --edges`"
        )
    ranked = RankedEdges(data.task, data.extent)
    wiring = ranked.wiring
    circuit = set(ranked.order[: ranked.circuit_size].tolist())
    used = {LOGITS, *(end for number in circuit for end in wiring[number][:2])}
    edges = {}
    for number, score in enumerate(ranked.ranking.scores):
        source, receiver, side = wiring[number]
        name = f"{_name(source)}->{_name(receiver)}{f'<{side[0]}>' if side else ''}"
        edges[name] = {"score": score, "in_graph": number in circuit}
    config = {
        "n_layers": wiring.n_layers,
        "n_heads": wiring.n_heads,
        "parallel_attn_mlp": wiring.parallel,
        "d_model": ranked.ranking.d_model,
    }
    nodes = {_name(end): {"in_graph": end in used} for end in (*wiring.sources, LOGITS)}
    return json.dumps({"cfg": config, "nodes": nodes, "edges": edges})
