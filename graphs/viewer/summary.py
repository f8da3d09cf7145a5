"""The few dozen nodes that a page opens on, and the order in which more appear.

The largest effects alone would be biases and copies of one embedding. So it starts from the explanation:
for each leading head, an edge that it carries, the two components that draw it there, and where the key's
came from.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphs.analysis.influence import all_incoming, share
from graphs.analysis.pruning import priority
from graphs.explanation import Explanation, HeadExplanation
from graphs.qk.edges import SIDES
from graphs.qk.reasons import Reason
from graphs.schema.kinds import CLASSES, ERRORS, LEARNED, NAMED, OWN_TOKENS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName
from graphs.schema.ranking import largest
from graphs.schema.tables import GraphData
from graphs.schema.terms import Term
from graphs.schema.why import WhyHead
from graphs.wording.why import reason_in_short

_NODES = {"features": 36, "writes": 24}
_DENSE = 0.2  # a feature that fires on more tokens is much like a bias
# An MLP or a position says little, unless the story has it.
_TELLING = (*LEARNED, *OWN_TOKENS, *CLASSES, Kind.SAYS, *ERRORS, Kind.HEAD_KEY)
_OUTPUTS = 3
_LEAST_OUTPUT = 0.1  # of the first one's weight
_A_CELL = 2  # nodes of one depth and position, beyond which only the story adds any


@dataclass(frozen=True)
class Thread:
    """One head's part in the story, as rows of the node table."""

    head: str
    query: int
    key: int
    edge: tuple[int, int] | None
    pair: tuple[int | None, int | None] | None  # the components that draw it, where they are nodes
    origin: tuple[int, int] | None  # the edge by which most of the key's came from another position
    why: str  # in the command's words


@dataclass(frozen=True)
class Summary:
    order: list[int]
    shown: int  # the most that a page opens on, if they fit
    story: int  # how many of the first are the outputs and the threads' nodes
    threads: list[Thread]


def summarise(data: GraphData, explanation: Explanation) -> Summary:
    nodes = data.nodes
    depth = nodes.depth
    lookup = Lookup(data)
    threads = [_thread(data, lookup, story) for story in explanation.heads]
    pairs = [
        *(pair for thread in threads for pair in (thread.edge, thread.pair)),
        *(t.origin for t in threads),
    ]
    weights = np.abs(data.output_weights[:_OUTPUTS])
    outputs = np.flatnonzero(weights >= _LEAST_OUTPUT * weights[0]).tolist()
    chosen = dict.fromkeys([*outputs, *(row for pair in pairs for row in pair or () if row is not None)])
    n_story = len(chosen)
    positions = set(nodes.position[list(chosen)].tolist())
    tokens = (nodes.kind == Kind.TOKEN) & np.isin(nodes.position, list(positions))
    chosen |= dict.fromkeys(np.flatnonzero(tokens).tolist())

    by_effect = largest(priority(nodes.kind, nodes.effect, nodes.frozen_effect), None)
    table = data.features
    dense = table[np.flatnonzero(table.density > _DENSE)].rows()
    is_dense = np.array([unit in dense for unit in zip(nodes.kind, nodes.layer, nodes.index, strict=True)])
    is_telling = np.isin(nodes.kind, _TELLING) & ~is_dense & np.isin(nodes.position, list(positions))
    cells = Counter((depth[row], nodes.position[row]) for row in chosen)
    for room in range(1, _A_CELL + 1):
        for row in by_effect[is_telling[by_effect]].tolist():
            cell = depth[row], nodes.position[row]
            if len(chosen) < _NODES[data.provenance.basis] and row not in chosen and cells[cell] < room:
                chosen[row] = None
                cells[cell] = cells[cell] + 1
    return Summary(list(chosen | dict.fromkeys(by_effect.tolist())), len(chosen), n_story, threads)


def _thread(data: GraphData, lookup: Lookup, story: HeadExplanation) -> Thread:
    rows = lookup.row_of
    edge = next(((rows[move.source.name], rows[move.target.name]) for move in story.moves), None)

    def row(node: NodeName | None) -> int | None:
        """Its own, or for a whole head, MLP or token direction, that of the strongest of its parts."""
        if node is None or str(node) in rows:
            return rows.get(str(node))
        return max(lookup.parts(node), key=lambda part: abs(data.nodes.frozen_effect[part]), default=None)

    tested = next((head for head in data.why.heads if head.head == story.head), None) if data.why else None
    query, key = map(row, _named_pair(story, tested, data.provenance.basis))
    key = key if key is not None and data.nodes.position[key] == story.key else None
    pair = None if query is None and key is None else (query, key)
    why = reason_in_short(data.why, tested) if data.why and tested else story.what_differs or story.in_short
    origin = None if key is None else _origin(data, key)
    return Thread(story.head, story.query, story.key, edge, pair, origin, why)


def _named_pair(story: HeadExplanation, tested: WhyHead | None, basis: str) -> list[NodeName | None]:
    """The query's and the key's components in the head's tested reason, or else those that draw it most."""
    if tested and tested.reasons and tested.basis == basis:
        return [NodeName.match(getattr(tested.reasons[0], side)) for side in SIDES]
    terms: Sequence[Term | Reason] = ()
    if story.change is not None:
        terms = story.change.terms if story.change.is_in_attention else ()
    elif story.reasons is not None:
        terms = story.reasons.writers if basis == "writes" else story.reasons.leading
    sides = (filter(None, (getattr(term, side) for term in terms)) for side in SIDES)
    return [next((component.node for component in side), None) for side in sides]


def _origin(data: GraphData, node: int) -> tuple[int, int] | None:
    nodes = data.nodes
    edges = data.edges
    here = np.flatnonzero(nodes.position[edges.target] == nodes.position[node])
    source = edges.source[here]
    target = edges.target[here]
    shares = share(edges.weight[here], all_incoming(nodes, edges)[target])
    stays = nodes.position[source] == nodes.position[node]
    reach = np.zeros(len(nodes))
    reach[node] = 1
    depth = nodes.depth[target]
    for born in range(nodes.depth[node], 0, -1):
        step = stays & (depth == born)
        reach += np.bincount(source[step], shares[step] * reach[target[step]], minlength=len(nodes))
    is_named = np.isin(nodes.kind, NAMED)
    flows = shares * reach[target] * (~stays & is_named[source] & is_named[target])
    return (int(source[flows.argmax()]), int(target[flows.argmax()])) if flows.max(initial=0) > 0 else None
