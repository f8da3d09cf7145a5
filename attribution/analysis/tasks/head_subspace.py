"""The few directions of the stream by which a head tells a task's right key from the wrong ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.weights import reading
from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.effects import find_mean
from attribution.analysis.tasks.passes import Passes, add_by_prompt
from attribution.analysis.tasks.results import HeadSubspace, Mean, RankHeld
from attribution.analysis.tasks.samples import Sample, ratio_moments
from attribution.analysis.tasks.sums import Key, Sums
from attribution.analysis.tasks.task_places import check_places, position_of
from attribution.engine.bases.subspaces import projected
from attribution.engine.qk import QKSide
from attribution.inputs.targets import Direction
from attribution.models.runner import Stream
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.patterns import HeadInputs, Scoring, Tile
from graphs.schema.frames import Records
from graphs.schema.names import Head
from graphs.schema.softmax import Floats

_SIDES: tuple[QKSide, QKSide] = ("query", "key")
Units = Float[Tensor, "2 rank d_model"]  # for the query and for the key


@dataclass(frozen=True)
class Choice:
    """A head's choice, from one place, of a key over some rivals or over all others."""

    passes: Passes
    head: Head
    query: str
    key: str
    versus: Sequence[str]

    @property
    def attention(self) -> Attention:
        return self.passes.model.transformer.blocks[self.head.layer].attention

    @cached_property
    def weights_read(self) -> Float[Tensor, "2 d_model d_head"]:
        """`W_Q` and `W_K`, with the norms' gains and no rotation."""
        block = self.passes.model.transformer.blocks[self.head.layer]
        return torch.stack([reading(block, side)[self.head.number].cpu().double() for side in _SIDES])

    def positions(self, case: Case) -> tuple[int, int, list[int]]:
        query, key, *named = (position_of(case, place) or 0 for place in (self.query, self.key, *self.versus))
        seen = self.passes.model.extent(case.tokens).keys(self.head.layer, query)
        rivals = sorted(set(named) if named else set(seen) - {0, key})
        if not rivals or key in rivals or not {key, *rivals} <= set(seen):
            raise ValueError(
                f"on {self.passes.rows.unit} {case.line}, head {self.head} has no choice from [{self.query}] "
                f"between [{self.key}] and other keys: it sees positions {seen[0]}-{seen[-1]}, so choose "
                "different places among those"
            )
        return query, key, rivals

    def scores(self, cases: Sequence[Case], query: Tensor, key: Tensor) -> Float[Tensor, "batch key"]:
        """From the head's own queries and keys. They are -inf for a key that it cannot see."""
        whole = slice(0, query.shape[-2])
        tile = Tile(HeadInputs(query, key, key), whole, whole, self.attention.scoring(self.head.number))
        return tile.masked(tile.scores())[range(len(cases)), [self.positions(case)[0] for case in cases]]

    def weights(self, cases: Sequence[Case], scores: Tensor) -> Float[Tensor, "batch key"]:
        """1 for the key, and for the rivals minus the softmax among them."""
        is_rival = torch.zeros(scores.shape, dtype=torch.bool)
        for row, case in enumerate(cases):
            is_rival[row, self.positions(case)[2]] = True
        among = Scoring(self.attention.scale, soft_cap=self.attention.soft_cap)
        weights = -among.softmax(scores.where(is_rival.to(scores.device), -torch.inf))
        weights[range(len(cases)), [self.positions(case)[1] for case in cases]] = 1
        return weights


def head_subspace(choice: Choice, rank: int, seed: int) -> HeadSubspace:
    passes = choice.passes
    rows = passes.rows
    if not 1 <= rank <= (most := min(choice.weights_read.shape[1:])):
        raise ValueError(f"the rank is {rank}, and a head reads {most} dimensions: give from 1 to that")
    check_places(rows, [choice.query, choice.key, *choice.versus])
    for case in rows.cases:
        choice.positions(case)
    if not rows.held_out:
        raise ValueError("a subspace is judged on held-out prompts: hold some out")
    find_mean(passes)
    passes.run("Finding the subspace", rows.chosen, partial(_add_products, choice))
    left, sizes, right = np.linalg.svd(passes.sums["products"][()])
    drawn = np.random.default_rng(abs(seed)).normal(size=(2, *left.shape))
    found, random = (_read_along(choice, own[..., :rank]) for own in (np.stack([left, right.T]), drawn))
    passes.run("Swapping the subspace", rows.held_out, partial(_add_swaps, choice, found, random))
    sample = Sample(passes.sums, rows.held_out)

    def mean(*key: object) -> Mean:
        return Mean(*sample.mean("swaps", key))

    ranks = (
        RankHeld(
            size,
            Mean(*sample.ratio("shares", (size,))),
            *(mean(kind, side, size) for kind in ("found", "random") for side in _SIDES),
        )
        for size in range(1, rank + 1)
    )
    return HeadSubspace(
        head=str(choice.head),
        query=choice.query,
        key=choice.key,
        versus=list(choice.versus),
        found_on=len(rows.chosen),
        held_out=sample.n,
        singular_values=(sizes[:rank] / (sizes.sum() or 1.0)).tolist(),
        lead=mean("lead"),
        attention=mean("attention"),
        query_swapped=mean("whole", "query"),
        key_swapped=mean("whole", "key"),
        ranks=Records(ranks),
        query_directions=Direction(found[0].numpy(), choice.head.layer),
        key_directions=Direction(found[1].numpy(), choice.head.layer),
    )


def _read_along(choice: Choice, in_head: Floats) -> Units:
    """The directions of the stream that give these coordinates of the query and the key, made orthonormal."""
    units, triangle = torch.linalg.qr(choice.weights_read @ torch.from_numpy(in_head))
    return units.where(triangle.diagonal(dim1=1, dim2=2)[:, None] >= 0, -units).mT


def _add_products(choice: Choice, cases: Sequence[Case]) -> Sums:
    """`q k^T` at the key, less its mean at the rivals, before any rotation and without biases."""
    sums = Sums()
    layer, number = choice.head
    done = choice.passes.prompts(cases)
    heads = done.heads[layer]
    weights = choice.weights(cases, choice.scores(cases, heads.query[:, number], heads.key[:, number]))
    x = done.x[layer] / choice.attention.norm.denominator(done.x[layer])
    queries = x[range(len(cases)), [choice.positions(case)[0] for case in cases]]
    keys = torch.einsum("bk,bkd->bd", weights, x)
    left, right = torch.stack([queries.cpu().double(), keys.cpu().double()]) @ choice.weights_read
    sums.add("products", (), left.T @ right)
    return sums


def _add_swaps(choice: Choice, found: Units, random: Units, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    layer, number = choice.head
    attention = choice.attention
    batch = choice.passes.contrasted(cases)
    x, baseline, heads = batch.prompt.x[layer], batch.baseline.x[layer], batch.prompt.heads[layer]
    positions = torch.arange(x.shape[1], device=x.device)
    own = {side: getattr(heads, side)[:, number] for side in _SIDES}
    scores = choice.scores(cases, **own)
    weights = choice.weights(cases, scores)

    def lead(scores: Tensor) -> Float[Tensor, "batch"]:
        return (scores.where(weights != 0, 0) * weights).sum(1)

    def add_attention(key: Key, /, **swapped: Stream) -> None:
        read = {
            side: getattr(attention.head_inputs(stream, positions, len(positions)), side)[:, number]
            for side, stream in swapped.items()
        }
        pattern = attention.scoring(number).softmax(choice.scores(cases, **own | read))
        add_by_prompt(sums, "swaps", cases, (pattern * (weights == 1)).sum(1), key)

    add_by_prompt(sums, "swaps", cases, lead(scores), ("lead",))
    add_attention(("attention",))
    for side in _SIDES:
        add_attention(("whole", side), **{side: baseline})
    for rank in range(1, found.shape[1] + 1):
        parts = {}
        for side, *both in zip(_SIDES, found, random, strict=True):
            spans = [units[:rank].to(x.dtype).to(x.device) for units in both]
            for kind, units in zip(("found", "random"), spans, strict=True):
                add_attention((kind, side, rank), **{side: x + projected(baseline - x, units)})
            part = attention.part_of(
                side, projected(x, spans[0]), x, heads.unnormed[side], positions, len(positions)
            )
            parts[side] = part[:, number]
        # What zeros score is ALiBi's bias, which no subspace holds.
        held = lead(choice.scores(cases, **parts)) - lead(
            choice.scores(cases, *(0 * p for p in parts.values()))
        )
        sums.add(
            "shares", (rank,), ratio_moments(held.cpu().double().numpy(), lead(scores).cpu().double().numpy())
        )
    return sums
