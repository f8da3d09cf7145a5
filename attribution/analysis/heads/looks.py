"""Where one head looks in one prompt, with the strongest terms and loadings of each look."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from attribution.analysis.heads.results import PAIRS_A_LOOK, Look
from attribution.engine.bases.basis import Reader
from attribution.engine.components import Components, node_names, places_of
from attribution.models.sublayers.tiles import TILE_QUERIES
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from graphs import Component, TermMatrix
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import Head, Triple
from graphs.schema.ranking import largest
from graphs.schema.records import feature_pairs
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
    names = node_names(targets.names)
    records = tuple(
        Component(str(name), label, 1.0) for name, label in zip(names, state.labels.of(names), strict=True)
    )
    return _strongest(matrix.keys, records, torch.cat(loadings, dim=1).cpu().double().numpy())


def _signature(matrix: TermMatrix, queries: Components, keys: Components) -> Floats:
    """Adds up one side's directions by their marginals, without the biases that all looks share."""
    rows, columns = ((side.kind != Kind.BIAS).cpu() for side in (queries, keys))
    values = (torch.from_numpy(matrix.values) * rows[:, None] * columns).float()

    def direction(marginal: Float[Tensor, "component"], components: Components) -> Float[Tensor, "d_model"]:
        return normalize(marginal @ normalize(components.vectors().cpu().float(), dim=1), dim=0)

    return torch.cat([direction(values.sum(1), queries), direction(values.sum(0), keys)]).double().numpy()
