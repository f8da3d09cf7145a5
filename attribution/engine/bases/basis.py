"""What the engine asks of a basis: which components the stream has, and how each reads its input."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, Names, named, names_of
from attribution.engine.edges import Incoming, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import ByBlock, ByDepth, effects
from attribution.engine.objective import Objective
from attribution.engine.writes import write_direction
from attribution.inputs.targets import Reading
from graphs.schema.kinds import EMBEDDINGS, WRITES, Kind
from graphs.schema.names import NodeName


@dataclass(frozen=True)
class Reader:
    """How targets read their input: by their own vector, by their encoder, or by the gradient of `T`."""

    reading: Reading
    gradients: ByDepth  # which only the `effect` reading uses
    neurons: ByBlock = field(default_factory=dict)  # the same gradients at the neurons, where they are known

    @property
    def of_outputs(self) -> "Reader":
        """A component that is `T` itself has no gradient to read by, and reads by its own vector."""
        return Reader("decoder", {}) if self.reading == "effect" else self


class Splitting(ABC):
    """One forward pass, split into components. It is all that QK terms need.

    `chunk_bytes` bounds each piece of work.
    """

    name: str  # as users choose it: features, writes or sources
    summed: Sequence[int] = ()  # the depths whose keys or neurons stay in sums until they are opened

    def __init__(self, forward: ForwardPass, chunk_bytes: int) -> None:
        self.forward = forward
        self.chunk_bytes = chunk_bytes
        self.opened: Names = names_of([], forward.tokens.device)

    @abstractmethod
    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        """Components that add up to the centred stream at these ascending positions. Each has one bias."""

    @abstractmethod
    def side_size(self, layer: int, position: int) -> int:
        """About how many rows a side of a term matrix has there. It computes no vector."""

    def opening(self, names: Names) -> Self:
        """The basis in which these parts of sums are components too."""
        return self

    def prepare(self, positions: Iterable[int]) -> None:  # noqa: B027
        """Gets ready for `stream` at these positions, where doing them together is faster."""


class Basis(Splitting):
    """A splitting whose components are born at some depth and read their inputs, and so can be nodes."""

    lasting: tuple[Kind, ...]  # the kinds that stay in the stream once they are born
    depths: range  # where components are born
    is_cumulative = False  # the stream is all that was born so far, and is not described afresh in each layer
    growing: Sequence[int] = ()  # the depths at which older components write again

    # What every basis says for itself.

    @abstractmethod
    def components(self, depth: int) -> Components:
        """A table with all that are born at one of `depths`. It may have older ones too."""

    @abstractmethod
    def edges(
        self, targets: Sequence[Components], reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """The edges into components, from all that they read or from those `among` some node ids."""

    @abstractmethod
    def point_edges(
        self, readings: PointReadings, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """The same for targets that read the stream at one place each."""

    @abstractmethod
    def objective(self, component: Components, reader: Reader) -> Objective:
        """One component's value, with its reading held, as the number to explain."""

    # What only some have to add to.

    def direction(
        self, node: NodeName, layer: int, rows: slice
    ) -> tuple[Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
        """A component's activation at these rows, perhaps zero, and its vector in `layer` per unit of it.

        Every basis knows the embeddings, the heads and the MLPs, whether or not they are its components.
        """
        if node.kind in WRITES:
            activation, vectors = write_direction(self.forward, node, rows)
            return activation, self.forward.centre(vectors)
        vectors = embeddings(self.forward, rows)[EMBEDDINGS.index(node.kind)]
        return vectors.new_ones(len(vectors)), vectors

    def beside(self, twin: "Basis") -> "Basis":
        """The basis in which this pass is compared with a twin's, component by component."""
        return self

    def later_write(self, components: Components, depth: int) -> Components:
        """What each of them adds at one of the `growing` depths, which for most is nothing."""
        return replace(components, depth=depth, directions=torch.zeros_like(components.directions))

    # What follows from those.

    def grown(self, components: Components, depth: int, since: int = 0) -> Components:
        """Components as they are at `depth`, with all that they have written after `since`."""
        for later in (later for later in self.growing if since < later <= depth):
            directions = components.directions + self.later_write(components, later).directions
            components = replace(components, directions=directions)
        return components

    def effects(self, components: Components, gradients: ByDepth) -> Float[Tensor, "component"]:
        """`dT/dx . c` for components at their birth, and for all that they write later."""
        later = (depth for depth in self.growing if depth > components.depth and depth in gradients)
        writes = (self.later_write(components, depth) for depth in later)
        return sum((effects(write, gradients) for write in writes), effects(components, gradients))

    def output_edges(
        self, objective: Objective, reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        if objective.component is None:
            return self.point_edges(objective.readings, among)
        return self.edges([objective.component], reader.of_outputs, among)


def embeddings(forward: ForwardPass, rows: slice) -> list[Float[Tensor, "row d_model"]]:
    """The tokens' embeddings, and the positions' if the model has any."""
    found = [forward.transformer.embedding(forward.tokens[rows])]
    if (learned := forward.transformer.position_embedding) is not None:
        found.append(learned[forward.positions[rows]])
    return list(map(forward.centre, found))


def embedding_components(forward: ForwardPass) -> list[Components]:
    """Those of every position but a bare sink."""
    pairs = zip(EMBEDDINGS, embeddings(forward, slice(forward.first_position, None)), strict=False)
    return [
        Components.of(0, named(kind, 0, forward.positions[forward.first_position :]), vectors)
        for kind, vectors in pairs
    ]


def sink_components(forward: ForwardPass, depth: int) -> Components:
    """All of position 0, and a zero bias there for the attention's own biases to join in QK terms.

    No dictionary describes it. What a real token has there beyond a bare sink is an error, so that paths
    lead through it.
    """
    x = forward.centre(forward.stream(depth)[0])
    parts = {Kind.SINK: x, Kind.BIAS: 0 * x}
    if not forward.first_position:
        parts[Kind.SINK] = forward.sink_part(x, depth)
        parts[Kind.ERROR] = x - parts[Kind.SINK]
    names = named(forward.tokens.new_tensor(list(parts)), depth // 2, forward.positions[:1])
    return Components.of(depth, names, torch.stack(list(parts.values())))


def only_among(sources: Components, ids: Int[Tensor, "id"] | None) -> Components:
    return sources if ids is None else sources[torch.isin(sources.ids, ids)]
