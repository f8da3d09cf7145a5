"""What the engine asks of a basis: where components are born, how far they reach, and how each reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, Names, named, names_of
from attribution.engine.edges import Incoming, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import ByBlock, ByDepth, Gradients, effects
from attribution.engine.objective import Objective
from attribution.inputs.targets import Reading
from graphs.schema.kinds import EMBEDDINGS, UNITS, Kind
from graphs.schema.names import NodeName

Control = Callable[[int], Float[Tensor, "d_model"]]  # a direction in each layer, of any length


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


@dataclass(frozen=True)
class Unlisted:
    """The components that were too weak to be listed one by one."""

    count: int
    kind: Kind
    effect: dict[int, float]  # by layer: the sum of their absolute effects


class Basis(ABC):
    """One forward pass, split into components. `chunk_bytes` bounds each piece of work."""

    name: str  # as users choose it: features or writes
    has_sums = False  # it has too many components to list, and keeps most in sums that it opens on request
    lasting: tuple[Kind, ...]  # the kinds that stay in the stream once they are born
    depths: range  # where components are born
    unlisted: Unlisted | None = None
    growing: Sequence[int] = ()  # the depths at which older components write again

    def __init__(self, forward: ForwardPass, chunk_bytes: int) -> None:
        self.forward = forward
        self.chunk_bytes = chunk_bytes

    @abstractmethod
    def on(self, forward: ForwardPass) -> "Basis":
        """The same basis, for another pass of the model."""

    def beside(self, twin: "Basis") -> "Basis":
        """The basis in which this pass is compared with a twin's, component by component."""
        return self

    # Where components are born, and how far they reach.

    @abstractmethod
    def components(self, depth: int) -> Components:
        """A table with all that are born at one of `depths`. It may have older ones too."""

    @abstractmethod
    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        """Components that add up to the centred stream at these ascending positions. Each has one bias."""

    @abstractmethod
    def side_size(self, layer: int, position: int) -> int:
        """About how many rows a side of a term matrix has there. It computes no vector."""

    def prepare(self, positions: Iterable[int]) -> None:  # noqa: B027
        """Gets ready for `stream` at these positions, where doing them together is faster."""

    def reach(self, node: NodeName) -> range:
        """The layers `l` whose `x_l` has this component."""
        first = (node.depth + 1) // 2
        return range(first, (self.forward.n_layers if node.kind in self.lasting else first) + 1)

    def later_write(self, components: Components, depth: int) -> Components:
        """What each of them adds at one of the `growing` depths, which for most is nothing."""
        return replace(components, depth=depth, directions=torch.zeros_like(components.directions))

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

    # How each reads its input.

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

    def output_edges(
        self, objective: Objective, reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        if objective.component is None:
            return self.point_edges(objective.readings, among)
        return self.edges([objective.component], reader.of_outputs, among)

    # Opening sums. A basis that lists all of its components has nothing to open.

    @property
    def opened(self) -> Names:
        return names_of([], self.forward.tokens.device)

    @property
    def closed(self) -> "Basis":
        """The same basis with nothing opened."""
        return self

    def head_layers(self, depth: int) -> list[int]:
        """The blocks whose heads are components, and have written by `depth`."""
        return []

    def listing(self, units: Int[Tensor, "unit"]) -> "Basis":
        """The basis whose `stream` has one sum in place of all features of sublayers but these."""
        return self

    def opening(self, names: Names) -> "Basis":
        """The basis in which these parts of sums are components too."""
        return self

    def opened_for_graph(
        self, gradients: Gradients, max_nodes: int | None, twin: ForwardPass | None
    ) -> "Basis":
        """The basis with the parts that a graph of this size may need, by their effects against any twin."""
        return self

    def strongest_parts(
        self, node: NodeName, gradients: ByDepth, count: int, twin: ForwardPass | None
    ) -> list[NodeName]:
        """If the node is a sum, its unopened parts of most effect."""
        return []

    def strongest_inputs(self, incoming: Incoming, column: int, count: int) -> list[NodeName]:
        """The parts of sums that have the largest edges into one target."""
        return []

    # Steering.

    def last_write(self, node: NodeName) -> int:
        """The last depth at which a component adds to the stream."""
        return node.depth

    def needs_whole_prompt(self, node: NodeName) -> bool:
        """Whether its `direction` cannot be found from a pass that continues another."""
        return False

    def direction(
        self, node: NodeName, layer: int, rows: slice
    ) -> tuple[Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
        """A component's activation at these rows, perhaps zero, and its vector in `layer` per unit of it."""
        if node.kind not in EMBEDDINGS:
            activation, vectors = self._direction(node, layer, rows)
            return activation, self.forward.centre(vectors)
        token, *position = self._embeddings(rows)
        vectors = token if node.kind == Kind.TOKEN else position[0]
        return vectors.new_ones(len(vectors)), vectors

    def control(self, node: NodeName, n_tokens: int, generator: torch.Generator) -> Control:
        """Draws another direction of the same sort, to steer by in the component's place."""
        if node.kind not in EMBEDDINGS:
            return self._control(node, generator)
        token = draw_another(n_tokens, int(self.forward.tokens[node.position]), generator)
        return lambda layer: self.forward.transformer.embedding(token)

    def control_name(self, node: NodeName) -> str:
        """What `control` draws from."""
        return "random tokens' embeddings" if node.kind in EMBEDDINGS else self._control_name(node)

    def peers(self, node: NodeName, depth: int, positions: Sequence[int]) -> Components:
        """The active components at these positions that are of the node's sort. It may be among them."""
        stream = self.stream(depth, positions)
        return stream[stream.is_among(UNITS)]

    @abstractmethod
    def peers_name(self, node: NodeName) -> str: ...

    def token_control(self, node: NodeName, generator: torch.Generator) -> Control | None:
        """Draws another token's direction, if the component is a token's or a part of one."""
        return None

    @abstractmethod
    def _direction(self, node: NodeName, layer: int, rows: slice) -> tuple[Tensor, Tensor]:
        """As `direction`, for what is no embedding. The vectors need not be centred."""

    @abstractmethod
    def _control(self, node: NodeName, generator: torch.Generator) -> Control:
        """As `control`, for what is no embedding."""

    @abstractmethod
    def _control_name(self, node: NodeName) -> str: ...

    def _gaussian(self, generator: torch.Generator) -> Control:
        like = self.forward.residuals[0]
        vector = torch.randn(like.shape[1], generator=generator).to(like)
        return lambda layer: vector

    def _embeddings(self, rows: slice) -> list[Float[Tensor, "row d_model"]]:
        """The tokens' embeddings, and the positions' if the model has any."""
        forward = self.forward
        found = [forward.transformer.embedding(forward.tokens[rows])]
        if (learned := forward.transformer.position_embedding) is not None:
            found.append(learned[forward.positions[rows]])
        return list(map(forward.centre, found))

    def _embedding_components(self) -> list[Components]:
        """Those of every position after the sink."""
        pairs = zip(EMBEDDINGS, self._embeddings(slice(1, None)), strict=False)
        return [
            Components.of(0, named(kind, 0, self.forward.positions[1:]), vectors) for kind, vectors in pairs
        ]

    def _sink(self, depth: int) -> Components:
        """All of position 0, and a zero bias there for the attention's own biases to join in QK terms."""
        x = self.forward.centre(self.forward.stream(depth)[0])
        kinds = self.forward.tokens.new_tensor([Kind.SINK, Kind.BIAS])
        return Components.of(
            depth, named(kinds, depth // 2, self.forward.positions[:1]), torch.stack([x, 0 * x])
        )


def draw_another(n: int, but: int, generator: torch.Generator) -> int:
    """A random number below `n` that is not `but`, if there is one."""
    return next((i for i in torch.randperm(n, generator=generator)[:2].tolist() if i != but), 0)


def only_among(sources: Components, ids: Int[Tensor, "id"] | None) -> Components:
    return sources if ids is None else sources[torch.isin(sources.ids, ids)]
