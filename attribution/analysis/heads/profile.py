"""One head over many prompts: the pairs that recur, and whether it does one thing or several."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from attribution.analysis.heads.looks import Pair, StudiedLook, study
from attribution.analysis.heads.results import Behaviour, HeadProfile, RecurringPair
from attribution.models.model import Prompt
from attribution.prompt_files import Entry
from attribution.tracing.state import PromptState
from dictionaries.progress import progress
from graphs.schema.names import Head
from graphs.schema.ranking import check_top
from graphs.schema.softmax import Floats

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
                n_queries += len(state.token_ids) - 1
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
            names = (component.name.partition("@")[0] for component in (first, second))
            seen[next(names), next(names), first.label, second.label].append((studied.look.prompt, value))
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
