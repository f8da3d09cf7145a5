"""Features over a task's prompts: their effects, and the edges among the leading ones."""

from collections.abc import Sequence

import torch

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.sums import Key, Sums
from attribution.engine.bases.basis import Reader
from attribution.engine.bases.differences import Differences
from attribution.engine.components import Components, summed, unit_ids, unit_of
from attribution.engine.edges import link
from attribution.interventions.batches import BatchGradients, Contrasted
from attribution.tracing import fit
from graphs.schema.kinds import TARGETS, WRITES

FeatureNode = tuple[int, str]  # a unit's id, and a place

_NOMINATED = 100  # features at a position, of each prompt, for a place in the mean graph


def _born(table: Components) -> Components:
    return table[table.is_new & table.is_among(TARGETS) & ~table.is_among(WRITES)]


def add_feature_effects(
    sums: Sums,
    passes: Passes,
    cases: Sequence[Case],
    batch: Contrasted,
    gradients: BatchGradients,
    is_rival: bool,
) -> None:
    """An effect is linear in its component, so the baseline's need not be matched with the prompt's."""
    n = len(cases[0].tokens)
    for i, (case, states) in enumerate(zip(cases, passes.states(cases, batch), strict=True)):
        assert passes.dictionaries is not None
        if not is_rival:
            sums.add(
                "warnings", (case.number,), len(fit.measure(states[0].basis, passes.dictionaries).warnings)
            )
        by_depth = gradients.by_depth(i)
        ids = []
        effects = []
        for sign, state in zip((1, -1), states, strict=True):
            for table in (_born(state.basis.components(depth)) for depth in state.basis.depths):
                ids.append(unit_ids(table.names) * n + table.position)
                effects.append(sign * state.basis.effects(table, by_depth))
        placed, effect = summed(torch.cat(ids), torch.cat(effects))
        top = effect.abs().topk(min(_NOMINATED, len(effect))).indices
        nominated = ((id_ // n, case.places[id_ % n]) for id_ in placed[top].tolist())
        sums.add_each(
            "counts of features by place", nominated, torch.stack([effect[top].abs(), effect[top]], 1)
        )
        unit, total = summed(placed // n, effect)
        sums.of(case.number).add_each(
            "features", ((id_,) for id_ in unit[total != 0].tolist()), total[total != 0]
        )


def add_feature_graph(
    sums: Sums,
    passes: Passes,
    nodes: Sequence[FeatureNode],
    cases: Sequence[Case],
    batch: Contrasted,
    gradients: BatchGradients,
) -> None:
    """The nodes' effects, and their edges: each is the prompt's less the baseline's, read by effect."""
    assert passes.dictionaries is not None
    has_edges = all(dictionary.has_encoder for dictionary in passes.dictionaries.members)
    depths = sorted({unit_of(unit).depth for unit, _ in nodes})
    for i, (case, (prompt, baseline)) in enumerate(zip(cases, passes.states(cases, batch), strict=True)):
        own = sums.of(case.number)
        n = len(case.tokens)
        wanted = prompt.forward.tokens.new_tensor(
            [unit * n + case.places.index(at) for unit, at in nodes if at in case.places]
        )
        differences = Differences(prompt.basis, baseline.basis)
        by_depth = gradients.by_depth(i)
        tables = map(_born, map(differences.components, depths))
        groups = [table[torch.isin(unit_ids(table.names) * n + table.position, wanted)] for table in tables]
        key_of: dict[int, Key] = {}
        for group in groups:
            keys = _keys(case, group)
            key_of |= dict(zip(group.ids.tolist(), keys, strict=True))
            own.add_each("feature nodes", keys, prompt.basis.effects(group, by_depth))
            if (last := prompt.basis.depths[-1]) == group.depth or prompt.basis.is_cumulative:
                own.add_each("direct effects", keys, prompt.basis.grown(group, last).dot(by_depth[last]))
        among = torch.cat([group.ids for group in groups])
        for piece in differences.edges(groups, Reader("effect", by_depth), among) if has_edges else ():
            links = link(piece, torch.ones_like(piece.sources.ids, dtype=torch.bool))
            ends = zip(
                piece.sources.ids[links.source].tolist(), piece.targets[links.target].tolist(), strict=True
            )
            paths = torch.column_stack([links.parts.residual, links.parts.mlp, links.parts.heads])
            edges = [(*key_of[source], *key_of[target]) for source, target in ends]
            own.add_each("feature edges", edges, paths.sum(1))
            sums.add_each("paths of feature edges", edges, paths)


def _keys(case: Case, group: Components) -> list[Key]:
    pairs = zip(unit_ids(group.names).tolist(), group.position.tolist(), strict=True)
    return [(unit, case.places[position]) for unit, position in pairs]
