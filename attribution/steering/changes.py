"""What a plan adds, worked out on a clean pass so that errors stay as they are; and what its controls add."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.activations import Activations
from attribution.steering.edits import Span
from attribution.steering.plan import ComponentEdit, Plan
from graphs.names import Kind, NodeName
from graphs.sweeps import Side


@dataclass(frozen=True)
class Stretch:
    """The clean pass at some positions."""

    positions: range
    tokens: Int[Tensor, "n"]
    stream: Sequence[Float[Tensor, "n d_model"]]  # x_0..x_L

    def rows(self, span: Span) -> slice:
        own = span.among(self.positions)
        return slice(own.start - self.positions.start, max(own.start, own.stop) - self.positions.start)


@dataclass(frozen=True)
class Change:
    """One edit in one layer, at scale 0. Variant 0 is the edit itself, and the others are its controls."""

    side: Side | Literal["output"]
    rows: slice  # of the stretch
    heads: Float[Tensor, "variant head"]  # 1 for a head that gets it; for outputs, what is added to the gain
    vectors: Float[Tensor, "variant row d_model"]  # empty for outputs


def changes_by_layer(
    run: Activations, plan: Plan, clean: Stretch, seeds: Sequence[int]
) -> dict[int, list[Change]]:
    """There is one control for each seed."""
    found, generators = defaultdict(list), [torch.Generator().manual_seed(seed) for seed in seeds]
    for edit in plan.components:
        rows, draws = clean.rows(edit.span), [_draw(run, edit.node, generator) for generator in generators]
        for layer in edit.layers if rows.stop > rows.start else ():
            activation, vectors = component(run, edit.node, layer, clean, rows)
            vectors = (change := amount(edit, activation)[:, None]) * vectors
            sizes = change.sign() * vectors.norm(dim=1, keepdim=True)
            controls = (sizes * _control(run, edit.node, layer, draw) for draw in draws)
            heads = vectors.new_zeros(1 + len(seeds), run.model.n_heads)
            heads[:, [head.number for head in edit.heads if head.layer == layer]] = 1
            found[layer].append(Change(edit.side, rows, heads, torch.stack([vectors, *controls])))
    orders = [
        [torch.randperm(run.model.n_heads, generator=own).tolist() for _ in range(run.model.n_layers)]
        for own in generators
        if plan.outputs
    ]
    for output in plan.outputs:
        (layer, number), gains = output.head, clean.stream[0].new_zeros(1 + len(seeds), run.model.n_heads)
        edited = _scaled_heads(plan, layer)
        others = (
            [head for head in order[layer] if head not in edited][edited.index(number)] for order in orders
        )
        gains[range(len(gains)), [number, *others]] = output.value - 1
        found[layer].append(Change("output", clean.rows(output.span), gains, gains.new_empty(0, 0, 0)))
    return found


def component(
    run: Activations, node: NodeName, layer: int, clean: Stretch, rows: slice
) -> tuple[Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
    """Its activation, which may be zero, and its vector in `layer` for an activation of 1."""
    transformer, x = run.model.transformer, clean.stream[node.layer][rows]
    activation = x.new_ones(len(x))
    if node.kind == Kind.FEATURE:
        own = run.dictionaries.layers[node.layer]
        activation, scale = own.encode(x)[:, node.index], own.scale(x)
        vectors = own.decoder(run.positions.new_tensor(node.index), layer).expand_as(x)
        vectors = vectors if scale is None else vectors * scale[:, None]
    elif node.kind == Kind.ERROR:
        *_, last = run.dictionaries.decompose([own[rows] for own in clean.stream[1 : layer + 1]])
        vectors = last.error
    else:
        vectors = transformer.embedding(clean.tokens[rows])
        vectors = vectors if node.kind == Kind.TOKEN else x - vectors
    return activation, transformer.final_norm.centre(vectors)


def amount(edit: ComponentEdit, activation: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
    """The new activation less the old."""
    if edit.mode == "add":
        return torch.full_like(activation, edit.value)
    return edit.value - activation if edit.mode == "set" else (edit.value - 1) * activation


def _draw(run: Activations, node: NodeName, generator: torch.Generator) -> Tensor:
    """Another feature of its dictionary, or in layer 0 another token. Failing both, a Gaussian vector."""
    if node.layer == 0:
        n, own = run.model.n_tokens, run.token_ids[node.position]
    elif node.layer in run.dictionaries.layers:
        n, own = run.dictionaries.layers[node.layer].width, node.index
    else:
        return torch.randn(run.model.d_model, generator=generator).to(run.stream[0])
    others = (i for i in torch.randperm(n, generator=generator)[:2].tolist() if i != own)
    return run.positions.new_tensor(next(others, 0))


def _control(run: Activations, node: NodeName, layer: int, draw: Tensor) -> Float[Tensor, "d_model"]:
    transformer, direction = run.model.transformer, draw
    if node.layer == 0:
        direction = transformer.embedding(draw)
    elif node.layer in run.dictionaries.layers:
        direction = run.dictionaries.layers[node.layer].decoder(draw, layer)
    return normalize(transformer.final_norm.centre(direction), dim=0)


def _scaled_heads(plan: Plan, layer: int) -> list[int]:
    return sorted({edit.head.number for edit in plan.outputs if edit.head.layer == layer})


def crowded_layers(run: Activations, plan: Plan) -> list[int]:
    """Those in which a control cannot scale as many other heads as the plan does."""
    return [i for i in range(run.model.n_layers) if 2 * len(_scaled_heads(plan, i)) > run.model.n_heads]
