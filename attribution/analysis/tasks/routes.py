"""The stage that follows the leading heads back: where they look, and who feeds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.features import FeatureNode, add_feature_graph
from attribution.analysis.tasks.passes import Passes, add_by_place
from attribution.analysis.tasks.sums import Sums
from attribution.interventions.patching import BatchGradients, Contrasted
from attribution.interventions.routes import head_change, mlp_change, read_writers
from attribution.models.runner import Stream
from attribution.models.sublayers.attention import SIDES
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName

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
    batch = passes.contrasted(cases)
    gradients = passes.gradients(cases, batch)
    writers = passes.writers
    readers = leaders.readers(writers)
    readings = batch.prompt.x[0].new_empty(len(readers), *batch.prompt.x[0].shape)
    readings[-1] = gradients.x[-1]
    for row, reader in enumerate(readers):
        if reader.writer is not None and reader.through in (SIDES[0], "MLP"):
            found = _readings(sums, leaders, cases, batch, gradients, writers[reader.writer], reader.place)
            readings[row : row + len(found)] = torch.stack(found)
    read = read_writers(batch, readings)
    add_by_place(sums, "routes", cases, read * _is_born_before(passes, readers).to(read))
    if leaders.features:
        add_feature_graph(sums, passes, leaders.features, cases, batch, gradients)
    return sums


def _readings(
    sums: Sums,
    leaders: Leaders,
    cases: Sequence[Case],
    batch: Contrasted,
    gradients: BatchGradients,
    writer: NodeName,
    place: str | None,
) -> list[Stream]:
    """What the effect of a head or an MLP reads of each of its inputs. A whole head's looks are added too."""
    is_there = batch.prompt.x[0].new_tensor([[place in (None, at) for at in case.places] for case in cases])
    if writer.kind == Kind.MLP:
        return [mlp_change(batch, writer.layer, gradients.x[writer.layer + 1] * is_there[..., None])]
    head = Head(writer.layer, writer.index)
    change = head_change(batch, *head, gradients.z[head.layer][:, :, head.number] * is_there[..., None])
    if place is None:
        is_query = is_there.new_tensor([[at == leaders.heads[head] for at in case.places] for case in cases])
        cells = torch.stack([*change.patterns, change.by_key], dim=-1)
        add_by_place(sums, "looks", cases, torch.einsum("bq,bqkc->bkc", is_query, cells), before=head)
    return change.readings


def _is_born_before(passes: Passes, readers: Sequence[Reader]) -> Float[Tensor, "reader writer"]:
    writers = passes.writers
    parallel = passes.model.transformer.blocks.shape.parallel

    def depth_read(reader: Reader) -> int:
        if reader.writer is None:
            return 2 * passes.model.n_layers
        return 2 * writers[reader.writer].layer + (reader.through == "MLP" and not parallel)

    return (
        torch.tensor([writer.depth for writer in writers])
        <= torch.tensor(list(map(depth_read, readers)))[:, None]
    )
