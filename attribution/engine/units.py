"""Units: components without their positions, which is how they are matched from prompt to prompt.

A token's own feature and a `says` lose their token too, since the next prompt has other tokens.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Names, names_of
from graphs.schema.kinds import KINDS, OF_ONE_TOKEN, TOKEN_DIRECTIONS, Kind
from graphs.schema.names import NodeName

_LAYERS = 2**9
_KINDS = 2**5
_WHOLES = [whole if (whole := KINDS[kind].whole) in TOKEN_DIRECTIONS else kind for kind in Kind]


def unit_ids(names: Names, whole_directions: bool = False) -> Int[Tensor, "n"]:
    """With `whole_directions`, a token's classes and its own part are one unit."""
    kind, layer, _, index, _ = names.unbind(1)
    if whole_directions:
        kind = kind.new_tensor(_WHOLES)[kind]
    is_numbered = ~torch.isin(kind, kind.new_tensor([*OF_ONE_TOKEN, *TOKEN_DIRECTIONS]))
    return ((index + 1) * is_numbered * _LAYERS + layer) * _KINDS + kind


def unit_id(unit: NodeName) -> int:
    return int(unit_ids(names_of([unit], torch.device("cpu"))))


def unit_of(id_: int) -> NodeName:
    rest, kind = divmod(id_, _KINDS)
    index, layer = divmod(rest, _LAYERS)
    return NodeName(Kind(kind), layer, index=index - 1)


def summed(
    ids: Int[Tensor, "n"], values: Float[Tensor, "n ..."]
) -> tuple[Int[Tensor, "id"], Float[Tensor, "id ..."]]:
    """The distinct ids, and the sum of the values of each."""
    distinct, place = ids.unique(return_inverse=True)
    return distinct, values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, place, values)
