"""What a prompt will take in memory, worked out before any of it is run.

The model's and the dictionaries' weights are already loaded, and are not counted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from attribution.models.model import Model
from dictionaries.attached import Attached
from dictionaries.memory import free_bytes
from dictionaries.storage.manifest import TOKEN_DIRECTIONS
from graphs.analysis.pruning import Footprints, footprints, footprints_of, reaching
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, NodeName

_MOST_CHUNK_BYTES = 2**28  # larger chunks are no faster, in a model up to the width below
_NARROW = 768
_CHUNK_SHARE = 0.25  # of what the prompt itself leaves spare
_COMPONENT_BYTES = 128  # its columns, its effect, and their copies while nodes are chosen
_EDGE_COPIES = 3  # of the edge table, at the peak of building and saving it
_USUAL_L0 = 32.0  # for SAEs that do not say
_DECODER_COPIES = 3  # of a sublayer's active decoder rows
_TASK_TOKENS = 512  # in a batch. On a CPU more are no faster
_TASK_BYTES = 2**31  # of a batch on a CPU. A model that fills them is at full speed on fewer tokens
_TASK_READINGS = 250  # vectors at a position, while the routes into the leading heads are followed


def _gigabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e9:.2g} GB"


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    total: int
    given: bool  # by the user; otherwise it is what is free
    base: int  # the residuals, their components and gradients, and the work on one block
    passes: int  # every block's pass and neuron gradient. If these do not fit, each is worked out when needed
    most_chunk: int
    one_run: int  # a changed copy of the prompt, with its logits
    host: int | None = None  # what the host has free, if the model is on a device with memory of its own
    release: Callable[[], None] = lambda: None  # lets go of the blocks' passes

    @property
    def chunk(self) -> int:
        """For one piece of a product that is worked out in pieces."""
        return min(self.most_chunk, int(_CHUNK_SHARE * (self.total - self.base)))

    @property
    def batch_size(self) -> int:
        """How many changed copies of the prompt fit in one chunk."""
        return max(1, self.chunk // self.one_run)

    def fits(self, n_bytes: float) -> bool:
        return self._with(n_bytes) <= self.total

    def require(self, n_bytes: float, what: str, remedy: str) -> None:
        if not self.fits(n_bytes):
            limit = f"{_gigabytes(self.total)} of memory is free: {remedy}"
            if self.given:
                limit = f"the budget is {_gigabytes(self.total)}: {remedy}, or raise memory_gb (--memory-gb)"
            raise ValueError(f"{what} would need about {_gigabytes(self._with(n_bytes))}, and {limit}")

    def make_room(self, n_bytes: float, what: str, remedy: str) -> None:
        """Lets go of the blocks' passes if that makes room for a result of this size, or else refuses it."""
        self.require(n_bytes, what, remedy)
        if not self.fits(n_bytes + self.passes):
            self.release()

    def make_room_on_host(self, n_bytes: float, what: str, remedy: str) -> None:
        """The same for a graph's tables, which are in the host's memory wherever the model is."""
        if self.host is None:
            self.make_room(n_bytes, what, remedy)
        elif n_bytes > self.host:
            raise ValueError(
                f"{what} would need about {_gigabytes(n_bytes)} of the host's memory, which has "
                f"{_gigabytes(self.host)} free: {remedy}"
            )

    def with_twin(self) -> "Budget":
        """The twin takes as much again, and so do their differences and the passes in between."""
        budget = replace(self, base=3 * self.base, passes=3 * self.passes)
        budget.require(0, "the prompt with its twin", "shorten them")
        return budget

    def _with(self, n_bytes: float) -> float:
        return self.base + min(n_bytes + self.most_chunk, n_bytes / (1 - _CHUNK_SHARE))


def check_memory_gb(memory_gb: float | None) -> None:
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise ValueError(f"memory_gb is {memory_gb}: give a positive number of gigabytes")


def _born(dictionaries: Attached, n_layers: int) -> list[float]:
    """For layers 0..L, how many new features to expect at a position."""
    layers = dictionaries.layers
    l0 = [layers[i].l0 or _USUAL_L0 if i in layers else 0 for i in range(n_layers + 1)]
    return np.diff(l0, prepend=0).clip(0).tolist() if dictionaries.kind == "crosscoder" else l0


def _measured(dictionaries: Attached) -> int:
    """How many token features a position has in a layer, with their classes and at most one `says`."""
    if dictionaries.tokens is None:
        return 0
    classes = dictionaries.tokens.calibration.classes
    return TOKEN_DIRECTIONS + 1 + (0 if classes is None else 2 * int(classes.k))


def _by_layer(dictionaries: Attached, born: Sequence[float]) -> list[float]:
    """For each layer, the sum over the layers whose features are components of it."""
    return np.cumsum(born).tolist() if dictionaries.kind == "crosscoder" else list(born)


def _feature_tables(model: Model, dictionaries: Attached, n: int) -> tuple[list[float], float]:
    """The number of distinct vectors in each layer's table of components, and of components in all."""
    born = _born(dictionaries, model.n_layers)
    distinct = [n * l0 for l0 in born]
    for layer, dictionary in dictionaries.layers.items():
        # With a scale, each position's vectors differ.
        if dictionary.scale(model.transformer.final_norm.weight[None]) is None:
            distinct[layer] = min(distinct[layer], dictionary.width)
    measured = _measured(dictionaries)
    # A token's directions are held as they were measured, as they were fitted, and as components.
    of_tokens = n * (9 + measured) if measured else 0
    vectors = [n + features + of_tokens for features in _by_layer(dictionaries, distinct)]
    return vectors, n * sum(l0 + measured + 3 for l0 in _by_layer(dictionaries, born))


def plan(model: Model, dictionaries: Attached | None, n: int, memory_gb: float | None) -> Budget:
    """The budget for a prompt of `n` tokens. It refuses one that cannot fit."""
    blocks = model.transformer.blocks
    sizes = blocks.sizes(n)
    d_heads = blocks.shape.n_heads * blocks.shape.d_head
    if dictionaries is None or dictionaries.sublayers:
        # A table for each sublayer, and each MLP's vectors once more when they are joined.
        vectors: list[float] = [n] * (2 * model.n_layers + 1)
        n_components = sum(vectors)
        for dictionary in dictionaries.sublayers if dictionaries else ():
            l0 = dictionary.l0 or _USUAL_L0
            vectors[dictionary.sublayer.depth] += 6 * n + _DECODER_COPIES * min(n * l0, dictionary.width)
            n_components += n * l0
    else:
        vectors, n_components = _feature_tables(model, dictionaries, n)
    residuals_and_gradients = n * (model.n_layers + 1 + 2 * len(vectors))
    held = (residuals_and_gradients + sum(vectors)) * model.d_model + n * d_heads * model.n_layers
    sources = 3 * max(vectors) * max(model.d_model, d_heads)
    base = model.dtype.itemsize * (held + sizes.kept + max(sizes.backward, sources))
    budget = Budget(
        total=free_bytes(model.device) if memory_gb is None else int(memory_gb * 1e9),
        given=memory_gb is not None,
        base=int(base + 2 * blocks.copied_bytes + _COMPONENT_BYTES * n_components),
        passes=model.dtype.itemsize * (sizes.kept + n * model.n_neurons) * model.n_layers,
        most_chunk=int(_MOST_CHUNK_BYTES * max(1, model.d_model / _NARROW)),
        one_run=model.dtype.itemsize * (sizes.kept + sizes.working + 3 * model.vocabulary.size),
        host=free_bytes(torch.device("cpu")) if model.device.type == "cuda" else None,
    )
    budget.require(0, f"a prompt of {n:,} tokens", "shorten it")
    return budget


def task_batch_size(model: Model, budget: Budget, n: int) -> int:
    """How many prompts of `n` tokens a task runs at a time, each with its twin and its gradients."""
    sizes = model.transformer.blocks.sizes(n)
    n_passes = 2 + (0 if model.transformer.blocks.copied_bytes else 3)  # what autograd keeps counts as three
    passes = n_passes * model.n_layers * (sizes.kept + n * n * model.n_heads)
    readings = n * model.d_model * (_TASK_READINGS + 4 * model.n_heads)
    one_prompt = model.dtype.itemsize * (passes + readings + 4 * model.vocabulary.size)
    budget.require(one_prompt, f"a task's prompt of {n:,} tokens", "shorten it")
    enough = 16 * _TASK_TOKENS // n
    if model.device.type == "cpu":
        enough = min(_TASK_TOKENS // n, _TASK_BYTES // one_prompt)
    return max(1, min(enough, (budget.total - budget.base) // (2 * one_prompt)))


def patched_runs(model: Model, budget: Budget, n: int, n_run: int, has_receivers: bool) -> int:
    """How many patched copies of a prompt of `n` tokens run at a time, each through its last `n_run`."""
    own_inputs = 4 * has_receivers * model.n_heads * n * model.d_model * model.dtype.itemsize
    enough = _TASK_TOKENS * (2 if model.device.type == "cpu" else 32) // n_run
    return min(enough, budget.chunk // (budget.one_run + own_inputs))


def edge_batch_size(model: Model, budget: Budget, n: int, n_cells: int) -> int:
    """How many prompts of `n` tokens have their edges ranked at a time. `n_cells` is receivers x sources."""
    sizes = model.transformer.blocks.sizes(n)
    # Each receiver's input, its norm's record and two gradients, and each source's change.
    streams = n * model.d_model * (18 * model.n_heads + 6)
    one_prompt = model.dtype.itemsize * (
        model.n_layers * (5 * (sizes.kept + n * n * model.n_heads) + streams)
        + 4 * model.vocabulary.size
        + 5 * n_cells
    )
    shared = 96 * n_cells  # the sums, the scores and their moments, in float64
    budget.require(one_prompt + shared, f"the edges of a prompt of {n:,} tokens", "shorten it")
    room = (budget.total - budget.base - shared) // 2
    if model.device.type == "cpu":
        room = min(room, _TASK_BYTES)
    return max(1, min(task_batch_size(model, budget, n), room // one_prompt))


def edge_bytes(model: Model, n_edges: float) -> float:
    return _EDGE_COPIES * n_edges * (2 * model.n_heads + 5) * model.dtype.itemsize


def expected_edges(
    model: Model,
    dictionaries: Attached | None,
    token_ids: Sequence[int],
    outputs: Sequence[NodeName],
    max_nodes: int | None,
) -> float:
    """Estimates a graph's edges before the model runs. With a budget it is too low: kept nodes bunch up."""
    extent = model.extent(token_ids)
    read = footprints_of(extent, outputs)
    if dictionaries is None or dictionaries.sublayers:
        split_depths = (
            {dictionary.sublayer.depth for dictionary in dictionaries.sublayers} if dictionaries else set()
        )
        n_nodes, n_edges = _of_writes(model, extent, read, split_depths)
    else:
        n_nodes, n_edges = _of_features(model, dictionaries, extent, read)
    return n_edges * (1.0 if max_nodes is None else min(1.0, max_nodes / max(n_nodes, 1))) ** 2


def _of_features(
    model: Model, dictionaries: Attached, extent: Extent, outputs: Footprints
) -> tuple[float, float]:
    """Nodes and edges, from the usual number of active features at each place with a path to an output."""
    born = np.array(_born(dictionaries, model.n_layers), dtype=float)
    sources = np.array(_by_layer(dictionaries, born.tolist())) + 2  # with the error and the bias
    born[1:] += _measured(dictionaries)
    sources += _measured(dictionaries)
    sources[0] = 1 + (model.transformer.position_embedding is not None)
    layer, position = np.indices((model.n_layers + 1, extent.n_positions)).reshape(2, -1)
    kind = np.where((layer > 0) & (position > 0), Kind.ERROR, Kind.BIAS)  # one stands for each place
    places = footprints(extent, (), kind, layer, position, np.full_like(kind, -1))
    found = reaching(extent, places, outputs)
    targets = found & (places.reads >= 0)
    n_keys = places.stop[targets] - places.first[targets].clip(1)
    n_edges = n_keys * sources[layer[targets] - 1] * (born[layer[targets]] + 1)
    return float((born[layer[found]] + 2).sum()), float(n_edges.sum())


def _of_writes(
    model: Model, extent: Extent, outputs: Footprints, split_depths: set[int]
) -> tuple[float, float]:
    """Nodes and edges with every key and neuron opened, up to the outputs' depth and position."""
    position = np.arange(1.0, outputs.stop.max())
    sources = np.ones_like(position)  # at each position
    n_edges = 0.0
    for layer, window in enumerate(extent.windows[: outputs.reads.max() // 2]):
        seen = window or extent.n_positions
        has_dictionary = 2 * layer + 1 in split_depths
        n_edges += (
            (_USUAL_L0 if has_dictionary else model.n_heads) * np.minimum(position[::-1], seen) @ sources
        )
        sources = sources + (_USUAL_L0 if has_dictionary else model.n_heads * np.minimum(position, seen))
        of_mlp = _USUAL_L0 if 2 * layer + 2 in split_depths else model.n_neurons
        n_edges += of_mlp * sources.sum()
        sources = sources + of_mlp
    return float(sources.sum()), float(n_edges)
