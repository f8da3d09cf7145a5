"""Named groups of nodes. A node is in at most one."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from graphs.schema.kinds import UNITS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName
from graphs.schema.records import Supernode
from graphs.schema.tables import GraphData
from graphs.schema.tokens import quote
from graphs.wording.labels import AUTOMATIC, unmarked

SIMILARITY = 0.7
LEAST_SIMILARITY = 0.4  # a graph keeps the cosines from here up

Groups = dict[str, list[int]]


def check_name(name: str) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or NodeName.match(name):
        raise ValueError(f"{name!r} cannot name a supernode: give printable text that is no node's name")


def by_hand(data: GraphData, lookup: Lookup, groups: Mapping[str, Sequence[str]]) -> Groups:
    """Adds these groups. A node leaves its old supernode, and a member that is one is merged in."""
    owners: dict[int, str] = {}
    for name, members in groups.items():
        check_name(name)
        if not members and name not in data.supernodes:
            raise ValueError(f"there is no supernode {quote(name)} to remove: to make it, list its nodes")
        for member in [members] if isinstance(members, str) else members:
            for row in lookup.rows(member).tolist():
                if owners.setdefault(row, name) != name:
                    raise ValueError(
                        f"{lookup.names[row]} is in both {quote(owners[row])} and {quote(name)}: "
                        "put it in one, or its edges would count twice"
                    )
    result: Groups = {}
    earlier = {row: name for row, name in lookup.supernode_of.items() if name not in groups}
    for row, name in (earlier | owners).items():
        result.setdefault(name, []).append(row)
    return result


def automatic(data: GraphData, similarity: float) -> Groups:
    """Joins nodes into chains, most alike first. One node a layer keeps two concepts from merging."""
    if not LEAST_SIMILARITY <= similarity <= 1:
        raise ValueError(f"the similarity is {similarity}: choose a cosine from {LEAST_SIMILARITY} to 1")
    nodes = data.nodes
    pairs = data.node_cosines
    result = dict(data.supernodes)
    taken = {*range(data.n_outputs), *(row for rows in result.values() for row in rows)}
    chains: dict[int, tuple[int, ...]] = {row: (row,) for row in range(len(nodes)) if row not in taken}
    for i in np.argsort(-pairs.cosine, kind="stable")[: np.count_nonzero(pairs.cosine >= similarity)]:
        first, second = (chains.get(int(end[i])) for end in (pairs.first, pairs.second))
        if first and second and set(nodes.layer[list(first)]).isdisjoint(nodes.layer[list(second)]):
            chains.update(dict.fromkeys(first + second, first + second))
    for chain in dict.fromkeys(chain for chain in chains.values() if len(chain) > 1):
        rows = sorted(chain, key=lambda row: nodes.layer[row])
        name = _name(data, rows)
        names = (name if n == 1 else f"{name} ({n})" for n in count(1))
        result[next(name for name in names if name not in result)] = rows
    return result


def _name(data: GraphData, rows: list[int]) -> str:
    """Names a chain by its node of most effect, as in `auto: L3-7@6 on " Aunt" 74%`."""
    nodes = data.nodes
    first = rows[int(np.abs(nodes.effect[rows]).argmax())]
    kind = Kind(nodes.kind[first])
    label = unmarked(data.component(first).facts) if kind in UNITS else kind.word
    return f"{AUTOMATIC}L{nodes.layer[rows[0]]}-{nodes.layer[rows[-1]]}@{nodes.position[first]} {label}"


def records(data: GraphData, lookup: Lookup) -> list[Supernode]:
    """Lists the supernodes. Writes add up, but features count only in their strongest layer."""
    nodes = data.nodes
    edges = data.edges
    owner = np.zeros(len(nodes), np.int32)  # from 1 up, with 0 for none
    for number, rows in enumerate(data.supernodes.values(), 1):
        owner[rows] = number
    of_source = owner[edges.source]
    inside = of_source == owner[edges.target]
    internals = np.bincount(of_source[inside], edges.weight[inside], len(data.supernodes) + 1)[1:]
    depth = nodes.depth
    found = []
    for (name, rows), internal in zip(data.supernodes.items(), internals, strict=True):
        by_depth = np.bincount(depth[rows], nodes.effect[rows])
        effect = float(
            by_depth.sum() if data.provenance.is_by_sublayer else by_depth[np.abs(by_depth).argmax()]
        )
        found.append(Supernode(name, [lookup.names[row] for row in rows], effect, float(internal)))
    return sorted(found, key=lambda supernode: -abs(supernode.effect))
