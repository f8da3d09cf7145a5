"""A graph's nodes and edges: nodes are chosen by effect, then edges are found from the logits down."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TypeVar

import numpy as np
import psutil
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.components import Components
from attribution.engine.edges import Incoming, IntoComponents, IntoLogits, Reading
from attribution.engine.effects import Gradients
from attribution.engine.frozen import FrozenBlock
from attribution.engine.labels import label
from attribution.engine.targets import Logits, logit_values
from graphs.names import Kind, NodeName
from graphs.pruning import Candidates, choose_nodes
from graphs.tables import N_SOURCE_KINDS, Edges, Floats, Ints, Nodes

Table = TypeVar("Table", Candidates, Nodes, Edges)

_COPIES = 3  # of the edge table, at the peak of building and saving it


def eligible(run: Activations, layer: int) -> Bool[Tensor, "component"]:
    """The components that could be nodes. The logits read only the last position of x_L."""
    components = run.components(layer)
    can_be_read = (components.position == run.positions[-1]) | (layer < run.model.n_layers)
    return components.in_stream & components.is_native & can_be_read


def choose(run: Activations, gradients: Gradients, budget: int | None) -> list[Bool[Tensor, "component"]]:
    """For each layer, the components that are kept."""
    masks = [eligible(run, layer) for layer in range(run.model.n_layers + 1)]
    if budget is not None:
        layers = []
        for layer, mask in enumerate(masks):
            all_ = run.components(layer)
            effect = all_.dot(gradients.stream[layer])
            persists = (all_.kind == Kind.FEATURE) & (run.dictionaries.kind == "crosscoder")
            columns = (all_.born, all_.position, effect, all_.is_target, persists)
            layers.append(Candidates(*(to_numpy(column[mask]) for column in columns)))
        kept = torch.from_numpy(choose_nodes(_stack(layers), budget)).to(run.model.device)
        by_layer = kept.split([len(layer.layer) for layer in layers])
        masks = [mask.masked_scatter(mask, chosen) for mask, chosen in zip(masks, by_layer, strict=True)]
    _check_size(run, masks)
    return masks


def _keys(run: Activations, masks: Sequence[Bool[Tensor, "component"]]) -> Int[Tensor, "node"]:
    return torch.cat([run.components(layer).keys[mask] for layer, mask in enumerate(masks)])


def _check_size(run: Activations, masks: Sequence[Bool[Tensor, "component"]]) -> None:
    n_edges, chosen = 0, _keys(run, masks)
    for layer in range(run.model.n_layers):
        below, above = run.components(layer), run.components(layer + 1)
        sources = below.position[torch.isin(below.keys, chosen)]
        targets = above.position[masks[layer + 1] & above.is_target]
        n_edges += int(torch.searchsorted(sources, targets, right=True).sum())
    needed = _COPIES * n_edges * (2 * run.model.n_heads + 5) * run.model.dtype.itemsize
    if needed > (available := psutil.virtual_memory().available):
        raise ValueError(
            f"this graph would have {n_edges:,} edges and need about {needed / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB of memory is free: lower max_nodes (--max-nodes)"
        )


def connect(
    run: Activations,
    blocks: Sequence[FrozenBlock],
    logits: Logits,
    gradients: Gradients,
    masks: Sequence[Bool[Tensor, "component"]],
    reading: Reading,
) -> tuple[Nodes, Edges]:
    """The kept nodes, logits first and then layer by layer downwards, and every edge among them."""
    incoming: Incoming | None = IntoLogits(run, logits)
    chosen, nodes = _keys(run, masks), [_logit_nodes(run, logits)]
    target_rows = np.arange(len(logits.token), dtype=np.int32)  # in nodes[-1]
    node_keys, source_keys, edges = [torch.full_like(logits.token, -1)], [], []
    for layer in range(run.model.n_layers, -1, -1):
        everything = run.components(layer)
        if incoming is not None:
            weights = incoming.weights(everything)
            # Attention can underflow to zero, and leave a chosen node with no edge.
            mask = torch.isin(everything.keys, chosen) & (weights != 0).any(1)
            _account(nodes[-1], target_rows, incoming, weights[~mask], everything.kind[~mask])
            first_target = sum(map(len, nodes[:-1]))
            edges.append(_edges(incoming, everything[mask], weights[mask], first_target + target_rows))
            source_keys.append(everything.keys[mask])

        kept = everything[masks[layer] & torch.isin(everything.keys, torch.cat(source_keys))]
        effects = (to_numpy(kept.dot(gradient[layer])) for gradient in (gradients.stream, gradients.frozen))
        nodes.append(_nodes(run, kept.names(), to_numpy(kept.activation), *effects))
        node_keys.append(kept.keys)
        target_rows = to_numpy(kept.is_target.nonzero()[:, 0])
        incoming = (
            IntoComponents(run, blocks[layer - 1], kept[kept.is_target], reading)
            if len(target_rows)
            else None
        )

    # A source may have been born far below its edge, so its row is known only now.
    keys, rows = torch.cat(node_keys).sort()
    found = (to_numpy(rows[torch.searchsorted(keys, own)]) for own in source_keys)
    return _stack(nodes), _stack(
        [replace(e, source=own[e.source]) for e, own in zip(edges, found, strict=True)]
    )


def _edges(
    incoming: Incoming, sources: Components, weights: Float[Tensor, "source target"], targets: Ints
) -> Edges:
    """Their sources count among `sources`, and their targets are taken from `targets`."""
    source, target = weights.nonzero(as_tuple=True)
    parts = {name: to_numpy(part) for name, part in vars(incoming.parts(sources, source, target)).items()}
    # Summed again from the parts, so that they add up to it even where rounding has cancelled digits.
    weight = parts["residual"] + parts["mlp"] + parts["heads"].sum(1)
    return Edges(to_numpy(source), targets[to_numpy(target)], weight=weight, **parts)


def _account(
    nodes: Nodes, rows: np.ndarray, incoming: Incoming, dropped: Float[Tensor, "source target"], kind: Tensor
) -> None:
    """Fill in, for the targets at `rows`, all of their value that no kept edge shows."""
    nodes.value[rows], nodes.constant[rows] = to_numpy(incoming.value()), to_numpy(incoming.constant())
    nodes.dropped[rows] = to_numpy(dropped.sum(0))
    by_kind = torch.nn.functional.one_hot(kind, N_SOURCE_KINDS).to(dropped.dtype)
    nodes.dropped_abs[rows] = to_numpy(dropped.abs().T @ by_kind)


def _nodes(
    run: Activations, names: Sequence[NodeName], activation: Floats, effect: Floats, frozen_effect: Floats
) -> Nodes:
    return Nodes(
        kind=np.array([name.kind for name in names], dtype=np.int8),
        layer=np.array([name.layer for name in names], dtype=np.int32),
        position=np.array([name.position for name in names], dtype=np.int32),
        index=np.array([name.index for name in names], dtype=np.int32),
        label=np.array([label(run, name) for name in names], dtype=np.str_),
        activation=activation,
        effect=effect,
        frozen_effect=frozen_effect,
        value=np.zeros_like(effect),
        constant=np.zeros_like(effect),
        dropped=np.zeros_like(effect),
        dropped_abs=np.zeros((len(names), N_SOURCE_KINDS), dtype=effect.dtype),
    )


def _logit_nodes(run: Activations, logits: Logits) -> Nodes:
    """A logit's effect is its own part of the weighted sum."""
    layer, position = run.model.n_layers + 1, len(run.token_ids) - 1
    names = [NodeName(Kind.LOGIT, layer, position, token) for token in logits.token.tolist()]
    effect = to_numpy(logits.weight * logit_values(run, logits))
    return _nodes(run, names, np.ones_like(effect), effect, effect)


def _stack(tables: Sequence[Table]) -> Table:
    names = (field.name for field in fields(tables[0]))
    return replace(tables[0], **{name: np.concatenate([getattr(t, name) for t in tables]) for name in names})
