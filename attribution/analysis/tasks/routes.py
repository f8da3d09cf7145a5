"""The stage that follows the leading heads back: where they look, and who feeds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.features import FeatureNode, add_feature_graph
from attribution.analysis.tasks.passes import Passes, add_by_place, add_by_prompt
from attribution.analysis.tasks.sums import Sums
from attribution.interventions.batches import BatchGradients, Contrasted
from attribution.interventions.routes import head_change, mlp_change, read_writers
from attribution.models.runner import Stream
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName
from graphs.schema.wiring import LOGITS, SIDES

WriterNode = tuple[int, str]  # a writer's number, and a place


@dataclass(frozen=True)
class Reader:
    """One input of a head or an MLP, at one place or at all. The metric reads last, and has no writer."""

    writer: int | None
    place: str | None
    through: str


@dataclass(frozen=True)
class Leaders:
    """What the first stages found most important."""

    heads: dict[Head, str]  # each with the place of most of its effect
    nodes: list[WriterNode]  # of the mean graph
    features: list[FeatureNode]

    def readers(self, writers: Sequence[NodeName]) -> list[Reader]:
        """In the order of the rows of the table of routes."""
        whole = [
            (writers.index(NodeName(Kind.HEAD, head.layer, index=head.number)), None) for head in self.heads
        ]
        inputs = {Kind.HEAD: SIDES, Kind.MLP: ("MLP",), Kind.TOKEN: ()}
        found = [
            Reader(writer, place, through)
            for writer, place in [*whole, *self.nodes]
            for through in inputs[writers[writer].kind]
        ]
        return [*found, Reader(None, None, "residual")]


def follow_routes(passes: Passes, leaders: Leaders, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    for branch, batch in passes.branches(cases):
        _follow(sums, passes, leaders, branch, batch, is_rival=branch[0] is not cases[0])
    return sums


def _follow(
    sums: Sums, passes: Passes, leaders: Leaders, cases: Sequence[Case], batch: Contrasted, is_rival: bool
) -> None:
    gradients = passes.gradients(cases, batch)
    writers = passes.writers
    readers = leaders.readers(writers)
    readings = batch.prompt.x[0].new_empty(len(readers), *batch.prompt.x[0].shape)
    readings[-1] = gradients.x[-1]
    for row, reader in enumerate(readers):
        if reader.writer is not None and reader.through in (SIDES[0], "MLP"):
            writer = writers[reader.writer]
            found = _readings(sums, leaders, cases, batch, gradients, writer, reader.place, is_rival)
            readings[row : row + len(found)] = torch.stack(found)
    read = read_writers(batch, readings)
    read *= _is_born_before(passes, readers).to(read)
    add_by_place(sums, "routes", cases, read)
    add_by_prompt(sums, "routes by writer", cases, read.sum(1))
    add_by_prompt(sums, "whole routes", cases, read.sum((1, 3)))
    if leaders.features:
        add_feature_graph(sums, passes, leaders.features, cases, batch, gradients)


def _readings(
    sums: Sums,
    leaders: Leaders,
    cases: Sequence[Case],
    batch: Contrasted,
    gradients: BatchGradients,
    writer: NodeName,
    place: str | None,
    is_rival: bool,
) -> list[Stream]:
    """What the effect of a head or an MLP reads of each of its inputs. A whole head's looks are added too."""
    is_there = batch.prompt.x[0].new_tensor([[place in (None, at) for at in case.places] for case in cases])
    if writer.kind == Kind.MLP:
        return [mlp_change(batch, writer.layer, gradients.x[writer.layer + 1] * is_there[..., None])]
    head = Head(writer.layer, writer.index)
    change = head_change(batch, *head, gradients.z[head.layer][:, :, head.number] * is_there[..., None])
    if place is None:
        is_query = is_there.new_tensor([[at == leaders.heads[head] for at in case.places] for case in cases])
        patterns = change.patterns * (not is_rival)  # a prompt's attention counts once
        cells = torch.stack([*patterns, change.by_key], dim=-1)
        add_by_place(sums, "looks", cases, torch.einsum("bq,bqkc->bkc", is_query, cells), before=head)
    return change.readings


def _is_born_before(passes: Passes, readers: Sequence[Reader]) -> Float[Tensor, "reader writer"]:
    ends = (LOGITS if reader.writer is None else passes.writers[reader.writer] for reader in readers)
    read = torch.tensor(list(map(passes.wiring.depth_read, ends)))
    return torch.tensor([writer.depth for writer in passes.writers]) <= read[:, None]
