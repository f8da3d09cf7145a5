"""GraphML, whose attributes are single numbers and texts that XML can hold."""

import io
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from graphs.analysis.lists import EdgeList, NodeList
from graphs.schema.lookup import Lookup
from graphs.schema.tables import GraphData
from graphs.schema.tasks import METRIC, TaskResult
from graphs.schema.tokens import printable

if TYPE_CHECKING:
    import networkx


def network(data: GraphData) -> "networkx.DiGraph[str]":
    """The graph for networkx: nodes by name, with the fields of `Node` and `Edge` as attributes."""
    import networkx  # slow to import, and most commands never need it

    lookup = Lookup(data)
    result: networkx.DiGraph[str] = networkx.DiGraph(tokens=data.tokens, **asdict(data.provenance))
    for node in map(NodeList(data, lookup).record, range(len(data.nodes))):
        attributes = dict(vars(node))
        result.add_node(attributes.pop("name"), **attributes)
    for edge in map(EdgeList(data, lookup).record, range(len(data.edges))):
        attributes = dict(vars(edge))
        result.add_edge(attributes.pop("source"), attributes.pop("target"), **attributes)
    return result


def graphml(data: GraphData) -> str:
    graph = network(data)
    for _, _, edge in graph.edges(data=True):
        for part in ("heads", "heads_direct"):
            edge |= {f"{part} {head}": loading for head, loading in edge.pop(part).items() if loading}
    return _written(graph)


def mean_graphml(task: TaskResult) -> str:
    """A task's mean graph. Two nodes may be joined through a query, a key and a value."""
    import networkx

    graph: networkx.MultiDiGraph[str] = networkx.MultiDiGraph(**asdict(task.metric))
    graph.add_node(METRIC, label="the metric", effect=task.change)
    graph.add_nodes_from((node.name, vars(node) | {"unit": None}) for node in task.nodes)
    for edge in task.edges:
        graph.add_edge(edge.source, edge.target, weight=edge.weight, through=edge.through, basis=edge.basis)
    return _written(graph)


def _written(graph: "networkx.DiGraph[str]") -> str:
    import networkx

    for attributes in (graph.graph, *graph.nodes.values()):
        flat = {name: _scalar(value) for name, value in attributes.items() if value is not None}
        attributes.clear()
        attributes.update(flat)
    file = io.BytesIO()
    networkx.write_graphml_xml(graph, file)
    return file.getvalue().decode()


def _scalar(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return printable(value) if isinstance(value, str) else value
