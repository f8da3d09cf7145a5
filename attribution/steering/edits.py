"""What is edited and where: the user's nodes and heads, checked against the prompt."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.steering.results import Side
from graphs import Graph
from graphs.names import Head, Kind, NodeName

CARRYING_SHARE = 0.2  # a head carries an edge if it has this share of the first head's importance


@dataclass(frozen=True)
class Edit:
    """A component of the clean run. Scaling it by `s` adds `(s - 1) * vector`, so errors stay as they are."""

    node: NodeName
    activation: float
    vector: Float[Tensor, "d_model"]


def find_edit(run: Activations, name: str) -> Edit:
    node = run.extent.node(name)
    if node.kind in (Kind.BIAS, Kind.SINK, Kind.LOGIT):
        raise ValueError(f"{name} cannot be steered: choose a feature, an error or an embedding")
    components = run.components(node.layer)
    alike = components[(components.kind == node.kind) & (components.index == node.index)]
    if len(found := alike.at(node.position)):
        return Edit(node, float(found.activation[0]), found.vectors()[0])
    if len(alike):
        places = ", ".join(map(str, alike.position[:10].tolist()))
        raise ValueError(f"{name} is not active, so scaling it would do nothing: it is active at {places}")
    if node.kind != Kind.FEATURE or node.layer == 0:
        raise ValueError(f"{name} does not exist: layer {node.layer} has no {node.kind.word} components")
    if node.index >= (width := run.dictionaries.manifest.settings.width):
        raise ValueError(f"{name} does not exist: a layer has features 0-{width - 1}")
    raise ValueError(
        f"{name} is not active anywhere in this prompt, so scaling it would do nothing: "
        "choose a feature from the graph or from a term matrix"
    )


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
            if all(head.layer != node.layer for head in chosen):
                raise ValueError(
                    f"{node} is read by the heads of layer {node.layer}, and none of them was chosen: "
                    f"add one, such as {Head(node.layer, 0)}"
                )
        if idle := [str(head) for head in chosen if all(head.layer != edit.node.layer for edit in edits)]:
            warnings.warn(f"no node is in the layer of {', '.join(idle)}: watched, not edited", stacklevel=2)
    return chosen


def warn_of_dead_ends(run: Activations, edits: Sequence[Edit], side: Side) -> None:
    """A flat sweep would read as a finding, where the edit simply has no path to the last position."""
    for node in (edit.node for edit in edits):
        blocks_that_can_move_it = run.model.n_layers - node.layer - (side == "query")
        if node.position < len(run.token_ids) - 1 and blocks_that_can_move_it == 0:
            warnings.warn(
                f"{node} cannot change the prediction: no later head can carry the edit to the last position",
                stacklevel=2,
            )


def _loaded_heads(run: Activations, graph: Graph, node: NodeName, side: Side) -> list[Head]:
    """The heads of the node's layer that carry the graph's edges into or out of its position."""
    importance: dict[Head, float] = defaultdict(float)
    for loading in graph.loadings():
        head = run.extent.head(loading.head)
        if head.layer == node.layer and node.position == (loading.query if side == "query" else loading.key):
            importance[head] += loading.importance
    if not importance:
        raise ValueError(
            f"no edge of the graph has position {node.position} on the {side} side "
            f"in layer {node.layer}, so no heads can be chosen for {node}: name them"
        )
    return [head for head, value in importance.items() if value >= CARRYING_SHARE * max(importance.values())]


def control_vectors(run: Activations, edits: Sequence[Edit], seed: int) -> Float[Tensor, "edit d_model"]:
    """For each edit, another direction of its layer's dictionary with the same norm."""
    generator, model = torch.Generator().manual_seed(seed), run.model
    vectors = []
    for edit in edits:
        node = edit.node
        if node.layer == 0:  # its dictionary is the vocabulary
            token = _draw(model.n_tokens, run.token_ids[node.position], generator)
            direction = model.transformer.final_norm.centre(model.transformer.token_embedding[token])
        else:
            feature = _draw(run.dictionaries.manifest.settings.width, node.index, generator)
            direction = run.dictionaries.decoder(node.layer, torch.tensor(feature, device=model.device))
        vectors.append(torch.nn.functional.normalize(direction, dim=0) * edit.vector.norm())
    return torch.stack(vectors)


def _draw(n: int, other_than: int, generator: torch.Generator) -> int:
    return next((i for i in torch.randperm(n, generator=generator)[:2].tolist() if i != other_than), 0)
