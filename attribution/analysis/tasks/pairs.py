"""The stage that finds why each leading head looks at its key: the QK pairs that recur among the prompts."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from attribution.analysis.heads.profile import strongest_cells
from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.sums import Sums
from attribution.analysis.tasks.task_places import look_in
from attribution.engine.bases.basis import Basis
from attribution.engine.components import Components, summed, unit_ids, unit_of
from attribution.engine.forward import ForwardPass
from attribution.engine.qk import score_terms, with_distances
from attribution.engine.writes import leading_keys
from attribution.tracing.terms import QKTerms
from graphs.qk.contrasts import contrast_weights, strongest_rivals
from graphs.schema.kinds import ERRORS, TELLING, Kind
from graphs.schema.names import Head, NodeName, Triple

RIVALS = 24  # the keys of highest score, which hold nearly all of the softmax among the others


def find_pairs(passes: Passes, looks: Mapping[Head, tuple[str, str]], cases: Sequence[Case]) -> Sums:
    """`looks` has each head's places of query and key."""
    sums = Sums()
    done = passes.prompts(cases)
    for i, case in enumerate(cases):
        state = passes.state_of(case.tokens, [x[i] for x in done.x])
        terms = QKTerms(state)
        found = (look_in(passes.model, case, head, *places) for head, places in sorted(looks.items()))
        seen = list(filter(None, found))
        rivals = {triple: strongest_rivals(terms.scores(triple), triple.key, RIVALS) for triple in seen}
        state.bases["writes"].prepare(
            position for triple in seen for position in (*triple[1:], *rivals[triple])
        )
        for triple in filter(rivals.get, seen):
            for basis in reversed(list(state.bases.values())):
                _add_pairs(sums, case, terms, basis, triple, rivals[triple])
    return sums


def _add_pairs(
    sums: Sums, case: Case, terms: QKTerms, basis: Basis, triple: Triple, rivals: list[int]
) -> None:
    """The terms of the contrast with the other keys, with each side's components summed by unit."""
    head, query, key = triple
    attention = basis.forward.block(head.layer).attention
    weights = contrast_weights(terms.scores(triple), key, rivals, attention.soft_cap)
    at_query = with_distances(basis.stream(2 * head.layer, [query]), attention)
    at_keys = with_distances(basis.stream(2 * head.layer, sorted([key, *rivals])), attention)
    weight = torch.from_numpy(weights)[at_keys.position.cpu(), None]
    projected = terms.frozen(head, "key").project(at_keys).cpu()
    rows, queries = summed(_units(at_query), terms.frozen(head, "query").project(at_query).cpu())
    columns, keys = summed(
        _units(at_keys), torch.stack([projected * weight, projected * (weight == 1)], dim=1)
    )
    contrast, at_key = (score_terms(queries, side, attention.scale).numpy() for side in keys.unbind(1))

    row_units, column_units = (list(map(unit_of, ids.tolist())) for ids in (rows, columns))
    row_kinds, column_kinds = (np.array([unit.kind for unit in units]) for units in (row_units, column_units))
    with_error = np.logical_or.outer(np.isin(row_kinds, ERRORS), np.isin(column_kinds, ERRORS))
    where = *head, basis.name
    sums.add("gaps", where, [1, contrast.sum(), contrast[with_error].sum()])
    for side, (ids, marginals) in enumerate([(rows, contrast.sum(1)), (columns, contrast.sum(0))]):
        sums.add_each("marginals", ((*where, side, id_) for id_ in ids.tolist()), marginals)
    # A query's bias says that every query favours the key. A key's bias is in all keys, and says nothing.
    is_named = np.outer(np.isin(row_kinds, [*TELLING, Kind.BIAS]), np.isin(column_kinds, TELLING))
    for i, j in strongest_cells(contrast * is_named):
        pair = *where, int(rows[i]), int(columns[j])
        details = (
            _detail(case, basis.forward, at_query, row_units[i], query),
            _detail(case, basis.forward, at_keys, column_units[j], key),
        )
        is_one_token = details[0] == details[1] and isinstance(details[0], int)
        is_on_rivals = at_key[i, j] < contrast[i, j] / 2
        sums.add("counts of pairs", pair, [1, contrast[i, j], is_on_rivals, is_one_token])
        for side, detail in enumerate(details):
            if detail is not None:
                sums.add("counts of details", (*pair, side, detail), [1])


def _units(components: Components) -> Int[Tensor, "n"]:
    return unit_ids(components.names, whole_directions=True).cpu()


def _detail(
    case: Case, forward: ForwardPass, table: Components, unit: NodeName, position: int
) -> int | str | None:
    """What a unit stands for at that position: a token's id, or the place that a head reads most."""
    if unit.kind in (Kind.TOKEN, Kind.ON, Kind.AFTER):
        return case.tokens[position - (unit.kind == Kind.AFTER)]
    if unit.kind == Kind.SAYS:
        return next(
            iter(table.index[(table.kind == Kind.SAYS) & (table.position == position)].tolist()), None
        )
    if unit.kind != Kind.HEAD:
        return None
    pattern = forward.pattern_rows(unit.layer, forward.positions[position, None])
    keys, _ = leading_keys(forward.block_pass(unit.layer).attention, pattern)
    return case.places[int(keys[unit.index])]
