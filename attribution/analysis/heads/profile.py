"""One head over many prompts: the pairs that recur, and whether it does one thing or several."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from attribution.analysis.heads.results import PAIRS_A_LOOK, Behaviour, HeadProfile, Look, RecurringPair
from attribution.engine.bases.basis import Reader
from attribution.engine.components import Components, node_names, places_of
from attribution.inputs.prompt_files import Entry
from attribution.models.model import Prompt
from attribution.models.sublayers.patterns import TILE_QUERIES
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from dictionaries.progress import progress
from graphs import Component, TermMatrix
from graphs.schema.components import feature_pairs
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import Head, Triple
from graphs.schema.ranking import check_top, largest
from graphs.schema.softmax import Floats

Pair = tuple[Component, Component, float]

_LOOKS_A_PROMPT = 16


@dataclass(frozen=True, eq=False)
class StudiedLook:
    look: Look
    pairs: list[Pair]
    moves: list[Pair]
    error: float
    signature: Floats  # each side's directions, weighted by their marginals: the two unit vectors end to end


def study(state: PromptState, head: Head, line: int, least: float) -> tuple[int, list[StudiedLook]]:
    """How many queries give a key other than the sink `least` attention, and the strongest of them."""
    rows = (
        state.forward.pattern_rows(head.layer, rows)[head.number, :, 1:].max(1)
        for rows in state.forward.positions.split(TILE_QUERIES)
    )
    attention, keys = (torch.cat(column) for column in zip(*rows, strict=True))
    n_looks = int((attention >= least).sum())
    queries = sorted(attention.topk(min(n_looks, _LOOKS_A_PROMPT)).indices.tolist())
    terms = QKTerms(state)
    text_of = state.model.vocabulary.text_of
    found = []
    terms.prepare([Triple(head, query, int(keys[query]) + 1) for query in queries])
    for query in queries:
        matrix = terms.matrix(Triple(head, query, key := int(keys[query]) + 1))
        look = Look(
            line, query, key, text_of(state.token_ids[query]), text_of(state.token_ids[key]), matrix.attention
        )
        sides = terms.components("query", head.layer, query), terms.components("key", head.layer, key)
        pairs = _strongest(matrix.queries, matrix.keys, matrix.values)
        moves = _moves(state, head, sides[1], matrix)
        found.append(StudiedLook(look, pairs, moves, matrix.shares()["error"], _signature(matrix, *sides)))
    return n_looks, found


def _strongest(rows: tuple[Component, ...], columns: tuple[Component, ...], values: Floats) -> list[Pair]:
    """The largest positive entries between features."""
    named = values * feature_pairs(rows, columns)
    return [(rows[i], columns[j], float(named[i, j])) for i, j in strongest_cells(named)]


def strongest_cells(values: Floats) -> list[tuple[int, int]]:
    """The few largest positive entries, which are the ones that count as recurring."""
    cells = zip(
        *np.unravel_index(largest(values.clip(min=0).ravel(), PAIRS_A_LOOK), values.shape), strict=True
    )
    return [(int(i), int(j)) for i, j in cells if values[i, j] > 0]


def _moves(state: PromptState, head: Head, sources: Components, matrix: TermMatrix) -> list[Pair]:
    """The head's largest direct loadings, from the key's features to those that it writes at the query."""
    born = next(depth for depth in state.basis.depths if depth > 2 * head.layer)
    above = state.basis.components(born).at(matrix.query)
    if not len(targets := above[above.is_target & above.is_among(FEATURES)]):
        return []
    loadings = []
    for piece in state.basis.edges([targets], Reader("decoder", {}), sources.ids):
        ends = torch.cartesian_prod(
            *(torch.arange(len(ids), device=ids.device) for ids in (piece.sources.ids, piece.targets))
        )
        found = piece.parts(*ends.T).heads_direct[:, head.number].view(len(piece.sources), -1)
        # A bias is a row of the matrix, and in a write basis it is no source.
        loadings.append(pad(found, (0, 0, 0, 1))[places_of(sources.ids, piece.sources.ids)])
    records = tuple(state.labels.components(node_names(targets.names)))
    return _strongest(matrix.keys, records, torch.cat(loadings, dim=1).cpu().double().numpy())


def _signature(matrix: TermMatrix, queries: Components, keys: Components) -> Floats:
    """Adds up one side's directions by their marginals, without the biases that all looks share."""
    rows, columns = ((side.kind != Kind.BIAS).cpu() for side in (queries, keys))
    values = (torch.from_numpy(matrix.values) * rows[:, None] * columns).float()

    def direction(marginal: Float[Tensor, "component"], components: Components) -> Float[Tensor, "d_model"]:
        return normalize(marginal @ normalize(components.vectors().cpu().float(), dim=1), dim=0)

    return torch.cat([direction(values.sum(1), queries), direction(values.sum(0), keys)]).double().numpy()


_MOST_CLUSTERS = 6
_MOST_CLUSTERED = 3000  # the other looks join the nearest cluster
_DISTINCT = 0.25  # the silhouette below which a split is usually taken to show no structure
_LEAST_LOOKS = 3  # for each cluster, on average
_EXAMPLES = 3


def profile(
    head: Head, entries: Sequence[Entry], run_of: Callable[[Prompt], PromptState], least: float, top: int
) -> HeadProfile:
    check_top(top)
    if not 0 < least <= 1:
        raise ValueError(f"the least attention is {least}: give a number above 0, up to 1")
    looks: list[StudiedLook] = []
    skipped = {}
    n_queries = 0
    n_looks = 0
    with progress("Profiling", len(entries), unit="prompts") as bar:
        for entry in entries:
            try:
                if entry.problem is not None:
                    raise ValueError(entry.problem)
                count, studied = study(state := run_of(entry.prompt), head, entry.line, least)
                looks += studied
                n_looks += count
                n_queries += len(state.token_ids) - state.extent.first_position
            except ValueError as error:
                skipped[entry.line] = str(error)
            bar.update()
    if len(skipped) == len(entries):
        first = next((f" The first, on line {line}: {why}" for line, why in skipped.items()), "")
        raise ValueError(f"there is no prompt that can be used: give one or more.{first}")
    silhouette, groups = _split(looks)
    return HeadProfile(
        head=str(head),
        prompts=len(entries) - len(skipped),
        skipped=skipped,
        queries=n_queries,
        looks=n_looks,
        studied=len(looks),
        error=statistics.mean(look.error for look in looks) if looks else 0.0,
        pairs=_recurring(((look, look.pairs) for look in looks), top),
        moves=_recurring(((look, look.moves) for look in looks), top),
        silhouette=silhouette,
        behaviours=sorted(map(_behaviour, groups), key=lambda behaviour: -behaviour.looks),
    )


def _recurring(found: Iterable[tuple[StudiedLook, list[Pair]]], top: int) -> list[RecurringPair]:
    """Lists the pairs that recur, by their number of prompts and then by their summed value."""
    seen: dict[tuple[str, str, str, str], list[tuple[int, float]]] = defaultdict(list)
    for studied, pairs in found:
        for first, second, value in pairs:
            pair = first.node.unit, second.node.unit, first.label, second.label
            seen[pair].append((studied.look.prompt, value))
    records = [
        RecurringPair(
            *pair, len(cases), len({line for line, _ in cases}), statistics.mean(value for _, value in cases)
        )
        for pair, cases in seen.items()
    ]
    return sorted(records, key=lambda pair: (-pair.prompts, -pair.looks * pair.mean))[:top]


def _split(looks: Sequence[StudiedLook]) -> tuple[float | None, list[Sequence[StudiedLook]]]:
    """Ward's clusters of the looks' signatures, as many as give the best silhouette by cosine distance."""
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import
    from scipy.spatial.distance import squareform

    if (most := min(_MOST_CLUSTERS, len(looks) // _LEAST_LOOKS)) < 2:
        return None, [looks] if looks else []
    signatures = np.stack([look.signature for look in looks])
    sample = signatures[:: 1 + (len(looks) - 1) // _MOST_CLUSTERED]
    squares = np.square(sample).sum(1)
    distances = (squares[:, None] + squares - 2 * sample @ sample.T).clip(0).round(9)
    tree = linkage(np.sqrt(squareform(distances, checks=False)), "ward")
    splits = (fcluster(tree, n, "maxclust") for n in range(2, most + 1))
    silhouette, labels = max(
        ((_silhouette(distances, split), split) for split in splits), key=lambda pair: pair[0]
    )
    if silhouette < _DISTINCT:
        return silhouette, [looks]
    centres = np.stack([sample[labels == n].mean(0) for n in np.unique(labels)])
    nearest = (np.square(centres).sum(1) - 2 * signatures @ centres.T).argmin(1)
    return silhouette, [[looks[i] for i in np.flatnonzero(nearest == n).tolist()] for n in np.unique(nearest)]


def _silhouette(distances: Floats, labels: np.ndarray) -> float:
    """How much nearer a point is to its own cluster than to the next, on average. A lone point counts 0."""
    members = labels[:, None] == np.unique(labels)
    if members.shape[1] < 2:
        return 0.0
    sums = distances @ members
    sizes = members.sum(0)
    peers = members @ sizes - 1
    within = sums[members] / peers.clip(1)
    other = np.where(members, np.inf, sums / sizes).min(1)
    return float(((other - within) / np.maximum(within, other).clip(1e-9) * (peers > 0)).mean())


def _behaviour(looks: Sequence[StudiedLook]) -> Behaviour:
    signatures = np.stack([look.signature for look in looks])
    typical = np.argsort(-signatures @ signatures.mean(0), kind="stable")[:_EXAMPLES]
    distance = statistics.median(look.look.query - look.look.key for look in looks)
    pairs = _recurring(((look, look.pairs) for look in looks), _EXAMPLES)
    return Behaviour(len(looks), distance, pairs, [looks[i].look for i in typical])
