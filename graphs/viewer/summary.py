"""The few dozen nodes that a page opens on, and the order in which more appear.

The largest effects alone would be biases and copies of one embedding. So it starts from the explanation:
for each leading head, an edge that it carries, the two features that draw it there, and where the key's
feature came from.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from graphs.analysis.influence import all_incoming, share
from graphs.qk.explanation import Explanation, HeadStory
from graphs.schema.kinds import Kind
from graphs.schema.lookup import Lookup
from graphs.schema.ranking import largest
from graphs.schema.tables import GraphData

_NODES = 36
_DENSE = 0.2  # a feature that fires on more tokens is much like a bias
_A_CELL = 2  # nodes of one layer and position, beyond which only the story adds any


@dataclass(frozen=True)
class Thread:
    """One head's part in the story, as rows of the node table."""

    head: str
    query: int
    key: int
    edge: tuple[int, int] | None
    pair: tuple[int, int] | None  # the query's and the key's feature
    origin: tuple[int, int] | None  # the edge by which most of the key's feature came from another position


@dataclass(frozen=True)
class Summary:
    order: list[int]
    shown: int
    threads: list[Thread]


def summarise(data: GraphData, explanation: Explanation) -> Summary:
    nodes, rows = data.nodes, Lookup(data).row_of
    threads = [_thread(data, rows, story) for story in explanation.heads]
    ends = (row for own in threads for pair in (own.edge, own.pair, own.origin) for row in pair or ())
    chosen = dict.fromkeys([*range(data.n_outputs), *ends])
    positions = set(nodes.position[list(chosen)].tolist())
    tokens = (nodes.kind == Kind.TOKEN) & np.isin(nodes.position, list(positions))
    chosen |= dict.fromkeys(np.flatnonzero(tokens).tolist())

    by_effect = largest(nodes.effect, None)
    table = data.features
    dense = set(
        zip(*(column[table.density > _DENSE].tolist() for column in (table.layer, table.index)), strict=True)
    )
    is_dense = np.array(
        [feature in dense for feature in zip(nodes.layer.tolist(), nodes.index.tolist(), strict=True)]
    )
    is_telling = (
        np.isin(nodes.kind, [Kind.FEATURE, Kind.ERROR]) & ~is_dense & np.isin(nodes.position, list(positions))
    )
    cells = Counter((nodes.layer[row], nodes.position[row]) for row in chosen)
    for room in range(1, _A_CELL + 1):
        for row in by_effect[is_telling[by_effect]].tolist():
            cell = nodes.layer[row], nodes.position[row]
            if len(chosen) < _NODES and row not in chosen and cells[cell] < room:
                chosen[row], cells[cell] = None, cells[cell] + 1
    return Summary(list(chosen | dict.fromkeys(by_effect.tolist())), len(chosen), threads)


def _thread(data: GraphData, rows: dict[str, int], story: HeadStory) -> Thread:
    edge = next(((rows[move.source.name], rows[move.target.name]) for move in story.moves), None)
    names = (
        (t.query.name, t.key.name)
        for t in (story.reasons.terms if story.reasons else ())
        if t.query and t.key
    )
    kept = ((rows[query], rows[key]) for query, key in names if query in rows and key in rows)
    pair = next((own for own in kept if data.nodes.position[own[1]] == story.key), None)
    return Thread(story.head, story.query, story.key, edge, pair, pair and _origin(data, pair[1]))


def _origin(data: GraphData, node: int) -> tuple[int, int] | None:
    nodes, edges = data.nodes, data.edges
    here = np.flatnonzero(nodes.position[edges.target] == nodes.position[node])
    source, target = edges.source[here], edges.target[here]
    shares = share(edges.weight[here], all_incoming(nodes, edges)[target])
    stays, reach = nodes.position[source] == nodes.position[node], np.zeros(len(nodes))
    reach[node] = 1
    for layer in range(nodes.layer[node], 0, -1):
        own = stays & (nodes.layer[target] == layer)
        reach += np.bincount(source[own], shares[own] * reach[target[own]], minlength=len(nodes))
    is_named = np.isin(nodes.kind, [Kind.FEATURE, Kind.TOKEN])
    flows = shares * reach[target] * (~stays & is_named[source] & is_named[target])
    return (int(source[flows.argmax()]), int(target[flows.argmax()])) if flows.max(initial=0) > 0 else None
