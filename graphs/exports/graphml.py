"""GraphML, whose attributes are single numbers and texts that XML can hold."""

import io
import json
from typing import Any

from graphs.graph import Graph
from graphs.tokens import printable


def graphml(graph: Graph) -> str:
    import networkx  # slow to import

    network, file = graph.to_networkx(), io.BytesIO()
    for _, _, edge in network.edges(data=True):
        for part in ("heads", "heads_direct"):
            edge |= {f"{part} {head}": loading for head, loading in edge.pop(part).items() if loading}
    for attributes in (network.graph, *network.nodes.values()):
        flat = {name: _scalar(value) for name, value in attributes.items() if value is not None}
        attributes.clear()
        attributes.update(flat)
    networkx.write_graphml_xml(network, file)
    return file.getvalue().decode()


def _scalar(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return printable(value) if isinstance(value, str) else value
