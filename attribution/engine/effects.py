"""First-order effects on the target, for every component and every (head, query, key)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.backward import pull_back
from attribution.engine.components import Components
from attribution.engine.objective import Objective
from attribution.models.attention import Tile
from graphs.names import Kind, NodeName
from graphs.tables import HeadEffects

MOST_HEAD_EFFECTS = 20_000


@dataclass(frozen=True)
class Effects:
    """By layer, up to the one that the target reads. Later layers have no effect on it."""

    components: Sequence[Float[Tensor, "component"]]  # in the unmodified model
    frozen_gradients: Sequence[Float[Tensor, "position d_model"]]  # with patterns and norms frozen
    heads: HeadEffects
    head_gradients: Sequence[Float[Tensor, "head position d_head"]]  # of their mixed values, by block
    outputs: tuple[NodeName, ...]

    def of(self, run: Activations, layer: int) -> Float[Tensor, "component"]:
        reached = layer < len(self.components)
        return self.components[layer] if reached else torch.zeros_like(run.components(layer).activation)

    def frozen(self, components: Components) -> Float[Tensor, "n"]:
        if components.layer < len(self.frozen_gradients):
            return components.dot(self.frozen_gradients[components.layer])
        return torch.zeros_like(components.activation)

    def score_gradients(
        self, run: Activations, layer: int, queries: list[int], scores: Tensor, pattern: Tensor
    ) -> Float[Tensor, "head query key"]:
        """`dT/dscore`, given those queries' rows of scores and of attention."""
        if layer >= len(self.head_gradients):
            result, (first, *keys) = torch.zeros_like(pattern), self.outputs
            if first.kind == Kind.QUERY and first.layer == layer + 1 and first.position in queries:
                for sign, key in zip((1, -1), keys, strict=False):  # T is this score, less its rival's
                    result[first.index, queries.index(first.position), key.position] = sign
            return result
        worth = self.head_gradients[layer][:, queries] @ run.block_pass(layer).heads.value.mT
        result = pattern * (worth - (pattern * worth).sum(-1, keepdim=True))
        cap = run.model.transformer.blocks[layer].attention.soft_cap
        return result if cap is None else result * (1 - (scores / cap).tanh().square())


class _StrongestTriples:
    """Those that are largest in `A dT/dA`, without the sink and self-attention, gathered tile by tile."""

    def __init__(self, like: Tensor) -> None:
        self._places = torch.empty(0, 4, dtype=torch.long, device=like.device)  # layer, head, query, key
        self._values = like.new_empty(0, 2)  # attention, effect
        self._least = 0.0

    def add(self, layer: int, tile: Tile, pattern: Tensor, effect: Float[Tensor, "head query key"]) -> None:
        effect.diagonal(tile.queries.start - tile.keys.start, 1, 2).zero_()
        if tile.keys.start == 0:
            effect[:, :, 0] = 0
        # Few rows have anything that is large enough, and finding those takes only one pass over the tile.
        least, most = effect.aminmax(dim=-1)
        head, query = (torch.maximum(-least, most) > self._least).nonzero(as_tuple=True)
        row, key = (effect[head, query].abs() > self._least).nonzero(as_tuple=True)
        cell = head[row], query[row], key
        places = (torch.full_like(key, layer), cell[0], cell[1] + tile.queries.start, key + tile.keys.start)
        self._places = torch.cat([self._places, torch.stack(places, dim=1)])
        self._values = torch.cat([self._values, torch.stack([pattern[cell], effect[cell]], dim=1)])
        if len(self._values) > 2 * MOST_HEAD_EFFECTS:
            sizes, top = self._values[:, 1].abs().topk(MOST_HEAD_EFFECTS, sorted=False)
            self._places, self._values, self._least = self._places[top], self._values[top], float(sizes.min())

    def table(self) -> HeadEffects:
        top = self._values[:, 1].abs().argsort(descending=True, stable=True)[:MOST_HEAD_EFFECTS]
        return HeadEffects(*to_numpy(self._places[top].T), *to_numpy(self._values[top].T))


def find_effects(run: Activations, objective: Objective) -> Effects:
    with torch.enable_grad():
        x = run.stream[objective.layer].detach().requires_grad_()
        (real,) = torch.autograd.grad(objective.total(x), x)
    frozen = torch.zeros_like(real).index_add_(
        0, objective.position, objective.weight[:, None] * objective.readings
    )
    gradients, triples = torch.stack([real, frozen]), _StrongestTriples(real)
    components, frozen_gradients, head_gradients = [], [], []
    for layer in range(objective.layer, -1, -1):
        if layer < objective.layer:
            block = run.model.transformer.blocks[layer]
            gradients, by_head = pull_back(
                block, run.block_pass(layer), gradients, partial(triples.add, layer)
            )
            head_gradients.append(by_head)
        components.append(run.components(layer).dot(gradients[0]))
        frozen_gradients.append(gradients[1].clone())
    return Effects(
        components[::-1], frozen_gradients[::-1], triples.table(), head_gradients[::-1], objective.outputs
    )
