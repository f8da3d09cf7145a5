"""Following a feature to the features that stand for the same thing in other layers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.interventions.steering.plan import ComponentEdit, reach
from dictionaries.dictionary import Dictionary
from graphs.schema.kinds import TOKEN_FEATURES, Kind
from graphs.schema.names import Head, NodeName

_LEAST_COSINE = 0.5  # with the last one that was found


def counterparts(
    basis: Basis, dictionaries: Mapping[int, Dictionary], edit: ComponentEdit, heads: Sequence[Head]
) -> list[ComponentEdit]:
    """The same edit for the heads that do not read its feature.

    Directions drift from layer to layer, so it goes a layer at a time, up and down.
    """
    if edit.node.kind in TOKEN_FEATURES:
        return _in_other_layers(basis, edit, heads)

    def decoder(node: NodeName, layer: int) -> Float[Tensor, "d_model"]:
        index = basis.forward.positions.new_tensor(node.index)
        return basis.forward.centre(dictionaries[node.layer].decoder(index, layer))

    def unit(layer: int, direction: Float[Tensor, "d_model"]) -> float:
        """The length of a unit of activation, over the residual's."""
        x = basis.forward.residuals[layer][edit.span.start, None]
        scale = 1.0 if (scales := dictionaries[layer].scale(x)) is None else float(scales)
        return scale * float(direction.norm() / basis.forward.centre(x).norm())

    reached = reach(basis, edit.node)
    layers = {head.layer for head in heads}
    found = []
    original = decoder(edit.node, reached.start)
    up = range(reached.stop, max(layers, default=0) + 1)
    down = range(reached.start - 1, min(layers, default=reached.start) - 1, -1)
    for way in (down, up):
        last = original
        for layer in way:
            if (node := _nearest(basis, dictionaries.get(layer), edit, layer, last)) is None:
                continue
            last = decoder(node, layer)
            if layer in layers:
                # A value that is set or added keeps its size beside the residual, which grows.
                ratio = 1 if edit.mode == "scale" else unit(reached.start, original) / unit(layer, last)
                new = _counterpart(edit, node, heads, layer, original, last)
                found.append(replace(new, value=edit.value * ratio))
    if missed := sorted(layers - set(reached) - {new.layers[0] for new in found}):
        warnings.warn(
            f"{edit} has no counterpart in layers {', '.join(map(str, missed))}: it is not edited there",
            stacklevel=2,
        )
    return sorted(found, key=lambda new: new.layers)


def _in_other_layers(basis: Basis, edit: ComponentEdit, heads: Sequence[Head]) -> list[ComponentEdit]:
    """A token feature has the same number and the same unit in every layer."""

    def direction(layer: int) -> Float[Tensor, "d_model"]:
        rows = slice(edit.span.start, edit.span.start + 1)
        return basis.direction(replace(edit.node, layer=layer), layer, rows)[1][0]

    original = direction(edit.node.layer)
    return [
        _counterpart(edit, replace(edit.node, layer=layer), heads, layer, original, direction(layer))
        for layer in sorted({head.layer for head in heads} - {0, edit.node.layer})
    ]


def _counterpart(
    edit: ComponentEdit,
    node: NodeName,
    heads: Sequence[Head],
    layer: int,
    original: Tensor,
    direction: Tensor,
) -> ComponentEdit:
    own = tuple(head for head in heads if head.layer == layer)
    cosine = float(torch.cosine_similarity(original, direction, dim=0))
    return replace(edit, node=node, heads=own, counterpart_of=str(edit), cosine=cosine)


def _nearest(
    basis: Basis, dictionary: Dictionary | None, edit: ComponentEdit, layer: int, to: Float[Tensor, "d_model"]
) -> NodeName | None:
    """Finds the nearest feature. To be scaled, or set to zero, it has to be active in the span."""
    if dictionary is None:
        return None
    if edit.mode == "scale" or not edit.value:
        components = basis.components(2 * layer)
        stop = edit.span.stop or len(basis.forward.span)
        active = components[
            (components.kind == Kind.FEATURE)
            & (components.position >= edit.span.start)
            & (components.position < stop)
        ]
        born = active.layer
        index = active.index
        directions = active.directions[active.row]
    else:
        index = torch.arange(dictionary.width, device=to.device)
        born = torch.full_like(index, layer)
        directions = dictionary.decoder(index, layer)
    cosines = torch.cosine_similarity(basis.forward.centre(directions), to)
    if not len(cosines) or cosines.max() < _LEAST_COSINE:
        return None
    return NodeName(Kind.FEATURE, int(born[cosines.argmax()]), edit.span.start, int(index[cosines.argmax()]))
