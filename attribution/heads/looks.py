"""Where one head looks in one prompt, with the strongest terms and loadings of each look."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.engine.frozen import FrozenBlock
from attribution.engine.labels import label
from attribution.engine.qk import QKTerms
from attribution.heads.results import Look
from attribution.models.attention import TILE_QUERIES
from graphs import Component, TermMatrix
from graphs.attention.softmax import Floats
from graphs.names import Head, Kind, Triple
from graphs.records import feature_pairs

Pair = tuple[Component, Component, float]

_LOOKS_A_PROMPT = 16
_PAIRS_A_LOOK = 5


@dataclass(frozen=True, eq=False)
class StudiedLook:
    look: Look
    pairs: list[Pair]
    moves: list[Pair]
    error: float
    signature: Floats  # each side's directions, weighted by their marginals: the two unit vectors end to end


def study(run: Activations, head: Head, line: int, least: float) -> tuple[int, list[StudiedLook]]:
    """How many queries give a key other than the sink `least` attention, and the strongest of them."""
    rows = (
        run.pattern_rows(head.layer, own)[head.number, :, 1:].max(1)
        for own in run.positions.split(TILE_QUERIES)
    )
    attention, keys = (torch.cat(column) for column in zip(*rows, strict=True))
    n_looks = int((attention >= least).sum())
    queries = sorted(attention.topk(min(n_looks, _LOOKS_A_PROMPT)).indices.tolist())
    terms, text_of, found = QKTerms(run), run.model.vocabulary.text_of, []
    terms.prepare(head.layer, queries)
    for query in queries:
        matrix = terms.matrix(Triple(head, query, key := int(keys[query]) + 1))
        look = Look(
            line, query, key, text_of(run.token_ids[query]), text_of(run.token_ids[key]), matrix.attention
        )
        sides = run.components(head.layer).at(query), run.components(head.layer).at(key)
        pairs = _strongest(matrix.queries, matrix.keys, matrix.values)
        moves = _moves(run, head, sides[1], matrix)
        found.append(StudiedLook(look, pairs, moves, matrix.shares()["error"], _signature(matrix, *sides)))
    return n_looks, found


def _strongest(rows: tuple[Component, ...], columns: tuple[Component, ...], values: Floats) -> list[Pair]:
    """The largest positive entries between features."""
    named = values * feature_pairs(rows, columns)
    cells = zip(*np.unravel_index(np.argsort(-named, axis=None)[:_PAIRS_A_LOOK], named.shape), strict=True)
    return [(rows[i], columns[j], float(named[i, j])) for i, j in cells if named[i, j] > 0]


def _moves(run: Activations, head: Head, sources: Components, matrix: TermMatrix) -> list[Pair]:
    """By the head's direct loadings, from the key's features to the query's in the next layer."""
    above = run.components(head.layer + 1).at(matrix.query)
    if not len(targets := above[above.is_target & (above.kind == Kind.FEATURE)]):
        return []
    block, device = FrozenBlock(run, sources), run.model.device
    ends = torch.cartesian_prod(*(torch.arange(len(own), device=device) for own in (sources, targets)))
    loadings = block.parts(block.read(targets), *ends.T).heads_direct[:, head.number].view(len(sources), -1)
    records = tuple(Component(str(name), label(run, name), 1.0) for name in targets.names())
    return _strongest(matrix.keys, records, loadings.cpu().double().numpy())


def _signature(matrix: TermMatrix, queries: Components, keys: Components) -> Floats:
    """Without the biases, which all looks share."""
    rows, columns = ((own.kind != Kind.BIAS).cpu() for own in (queries, keys))
    values = (torch.from_numpy(matrix.values) * rows[:, None] * columns).float()

    def direction(marginal: Float[Tensor, "component"], own: Components) -> Float[Tensor, "d_model"]:
        return normalize(marginal @ normalize(own.vectors().cpu().float(), dim=1), dim=0)

    return torch.cat([direction(values.sum(1), queries), direction(values.sum(0), keys)]).double().numpy()
