"""What is edited and where: the user's nodes and heads, checked against the prompt."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.finding import at_every_position, find_component
from attribution.steering.results import Side
from graphs import Graph
from graphs.names import READOUTS, Head, Kind, NodeName

CARRYING_SHARE = 0.2  # a head carries an edge if it has this share of the first head's importance


@dataclass(frozen=True)
class Edit:
    """A component of the clean run. Scaling it by `s` adds `(s - 1) * vector`, so errors stay as they are."""

    node: NodeName
    layer: int  # whose residual it is a component of: for a crosscoder's feature, any from its birth on
    activation: float
    vector: Float[Tensor, "d_model"]


def _reach(run: Activations, node: NodeName) -> range:
    is_feature = node.kind == Kind.FEATURE
    return run.dictionaries.layers[node.layer].reach if is_feature else range(node.layer, node.layer + 1)


def find_edit(run: Activations, name: str) -> Edit:
    """In the layer of the node's name."""
    node = run.extent.node(name)
    if node.kind in (Kind.BIAS, Kind.SINK, *READOUTS):
        raise ValueError(f"{name} cannot be steered: choose a feature, an error or an embedding")
    found = find_component(run, node, "scaling it would do nothing")
    return Edit(node, node.layer, float(found.activation[0]), found.vectors()[0])


def choose_heads(
    run: Activations, graph: Graph, edits: Sequence[Edit], side: Side, heads: str | Sequence[str]
) -> list[Head]:
    """The heads whose inputs are edited. For a residual edit, those that are watched and never frozen."""
    if side != "residual":
        for edit in edits:
            if edit.node.layer == run.model.n_layers:
                raise ValueError(
                    f"{edit.node} comes after the last block, so no head reads it: use side residual"
                )
    if heads == "auto":
        if side == "residual":
            return []
        return sorted({head for edit in edits for head in _loaded_heads(run, graph, edit.node, side)})
    names = heads.split(",") if isinstance(heads, str) else heads
    chosen = list(dict.fromkeys(run.extent.head(name) for name in names))
    if side != "residual":
        for node in (edit.node for edit in edits):
            if all(head.layer not in _reach(run, node) for head in chosen):
                later = " and later" if len(_reach(run, node)) > 1 else ""
                raise ValueError(
                    f"{node} is read by the heads of layer {node.layer}{later}, and none of them was chosen: "
                    f"add one, such as {Head(node.layer, 0)}"
                )
        read = {layer for edit in edits for layer in _reach(run, edit.node)}
        if idle := [str(head) for head in chosen if head.layer not in read]:
            warnings.warn(f"no node is in the layer of {', '.join(idle)}: watched, not edited", stacklevel=2)
    return chosen


def place_edits(run: Activations, edits: Sequence[Edit], side: Side, heads: Sequence[Head]) -> list[Edit]:
    """A side edit is made in each chosen layer that has the node, by that layer's decoder.

    A residual edit is made once, at birth, and the model carries it on.
    """
    if side == "residual":
        return list(edits)
    return [
        replace(
            edit,
            layer=layer,
            vector=at_every_position(run, edit.node, layer).at(edit.node.position).vectors()[0],
        )
        for edit in edits
        for layer in _reach(run, edit.node)
        if any(head.layer == layer for head in heads)
    ]


def warn_of_dead_ends(run: Activations, edits: Sequence[Edit], side: Side, position: int) -> None:
    """A flat sweep would read as a finding, where the edit simply has no path to the prediction."""
    for node, layer in {edit.node: edit.layer for edit in reversed(edits)}.items():
        blocks_that_can_move_it = run.model.n_layers - layer - (side == "query")
        if node.position > position or (node.position < position and blocks_that_can_move_it == 0):
            warnings.warn(
                f"{node} cannot change the prediction: no later head can carry it to position {position}",
                stacklevel=2,
            )


def _loaded_heads(run: Activations, graph: Graph, node: NodeName, side: Side) -> list[Head]:
    """The heads that read the node, and carry the graph's edges into or out of its position."""
    importance: dict[Head, float] = defaultdict(float)
    for loading in graph.loadings():
        head = run.extent.head(loading.head)
        if head.layer in _reach(run, node) and node.position == (
            loading.query if side == "query" else loading.key
        ):
            importance[head] += loading.importance
    if not importance:
        raise ValueError(
            f"no edge of the graph has position {node.position} on the {side} side "
            f"in layer {node.layer}, so no heads can be chosen for {node}: name them"
        )
    return [head for head, value in importance.items() if value >= CARRYING_SHARE * max(importance.values())]


def control_vectors(run: Activations, edits: Sequence[Edit], seed: int) -> Float[Tensor, "edit d_model"]:
    """For each edit, another direction of its dictionary with the same norm: one feature for each node."""
    generator, model, layers = torch.Generator().manual_seed(seed), run.model, run.dictionaries.layers
    drawn: dict[NodeName, int] = {}
    vectors = []
    for edit in edits:
        node = edit.node
        if node.layer == 0:  # its dictionary is the vocabulary
            direction = model.transformer.embedding(
                _draw(model.n_tokens, run.token_ids[node.position], generator)
            )
        elif node.layer not in layers:
            direction = torch.randn(model.d_model, generator=generator).to(edit.vector)
        else:
            feature = drawn.setdefault(node, _draw(layers[node.layer].width, node.index, generator))
            direction = layers[node.layer].decoder(torch.tensor(feature, device=model.device), edit.layer)
        direction = model.transformer.final_norm.centre(direction)
        vectors.append(torch.nn.functional.normalize(direction, dim=0) * edit.vector.norm())
    return torch.stack(vectors)


def _draw(n: int, other_than: int, generator: torch.Generator) -> int:
    return next((i for i in torch.randperm(n, generator=generator)[:2].tolist() if i != other_than), 0)
