"""A head's attention before and after an edit, at the few pairs of positions that tell the story."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.interventions.steering.plan import SteeringPlan
from attribution.models.sublayers.patterns import HeadInputs, Tile
from graphs.schema.names import Head
from graphs.schema.sweeps import AttentionChange

_LEAST_MOVED = 0.01


def queries_and_keys(
    forward: ForwardPass, head: Head, edited: HeadInputs | None = None
) -> Float[Tensor, "batch 2 position d_head"]:
    """One head's queries and keys: the clean pass's, or an edited pass's at the last positions."""
    clean = forward.block_pass(head.layer).attention.heads
    both = torch.stack([clean.query[head.number], clean.key[head.number]])[None]
    if edited is not None:
        both = both.repeat(len(edited.key), 1, 1, 1)
        both[:, 0, -edited.query.shape[2] :] = edited.query[:, head.number]
        both[:, 1] = edited.key[:, head.number]
    return both


def attention_changes(
    forward: ForwardPass,
    batch_size: int,
    plan: SteeringPlan,
    head: Head,
    position: int,
    steered: Float[Tensor, "scale 2 position d_head"],
) -> list[list[AttentionChange]]:
    """For each scale. The pairs are the one in question, and those that lose and gain most attention.

    The latter have an edited position on the edited side. BOS is left out; self-attention comes last.
    """
    attention = forward.block(head.layer).attention
    as_query, as_key = _edited(forward, plan, head, position)
    aim = plan.pair or (position, -1)
    batches = steered.split(batch_size)
    clean_tiles, *steered_tiles = (
        attention.tiles(HeadInputs(both[:, 0], both[:, 1], both[:, 1]), head.number)
        for both in (queries_and_keys(forward, head), *batches)
    )
    best: list[tuple[float, int, int, int] | None] = [None] * 3  # a size, and a tile's number, row and column
    for number, tile in enumerate(clean_tiles):
        queries = forward.positions[tile.queries, None]
        keys = forward.positions[tile.keys]
        is_aim = (queries == aim[0]) & (keys == aim[1])
        is_edited = as_query[queries] | (as_key[keys] & (queries <= position))
        allowed = (
            (is_aim | is_edited) & (keys >= forward.first_position) & tile.masked(tile.scores())[0].isfinite()
        )
        least = most = before = tile.pattern()[0]
        for tiles in steered_tiles:
            pattern = tiles[number].pattern()
            least = torch.minimum(least, pattern.amin(0))
            most = torch.maximum(most, pattern.amax(0))
        preferred = 2 * (queries != keys) + 4 * ((queries == aim[0]) & (queries != keys))
        preferred += 8 * is_aim
        for i, measure in enumerate((before + preferred, before - least, most - before)):
            size, cell = (measure * allowed + allowed - 1).flatten().max(0)
            if size >= (_LEAST_MOVED if i else 0) and ((old := best[i]) is None or size > old[0]):
                best[i] = float(size), number, *divmod(int(cell), len(keys))
    found: list[list[AttentionChange]] = [[] for _ in steered]
    for number, row, column in sorted({place[1:] for place in best if place is not None}):
        tile = clean_tiles[number]
        pair = tile.queries.start + row, tile.keys.start + column
        (clean,) = _cell(tile, row, column)
        cells = (cell for tiles in steered_tiles for cell in _cell(tiles[number], row, column))
        for at_scale, (after, score) in zip(found, cells, strict=True):
            at_scale.append(AttentionChange(str(head), *pair, clean[0], after, clean[1], score))
    return found


def _cell(tile: Tile, row: int, column: int) -> list[list[float]]:
    """The attention and the score of one pair of positions, in each run."""
    return torch.stack([tile.pattern()[:, row, column], tile.scores()[:, row, column]], dim=1).tolist()


def _edited(
    forward: ForwardPass, plan: SteeringPlan, head: Head, position: int
) -> Bool[Tensor, "2 position"]:
    """The positions that are edited as queries and as keys.

    An output counts as a query at the prediction, if it can, and as a key for the heads of later layers.
    """
    found = torch.zeros(2, len(forward.span), dtype=torch.bool, device=forward.tokens.device)
    for edit in [in_head for in_head in plan.components if head in in_head.heads] or plan.components:
        sides = {"query": [0], "residual": [0, 1]}.get(edit.side, [1])
        found[sides, edit.span.start : edit.span.stop] = True
    for whole in plan.whole_heads:
        edited = whole.span.among(range(len(forward.span)))
        is_its_key = whole.side in ("key", "value") and whole.head == head
        found[1, list(edited)] |= whole.head.layer < head.layer or is_its_key
        found[0, position if position in edited else list(edited)] = True
    return found
