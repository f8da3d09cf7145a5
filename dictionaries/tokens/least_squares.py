"""Non-negative least squares on two or three directions, for many rows at once."""

from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

_RIDGE = 1e-12  # keeps parallel directions from dividing by zero


def nonnegative_fit(
    targets: Float[Tensor, "n d_model"], directions: Float[Tensor, "n m d_model"]
) -> tuple[Float[Tensor, "n m"], Float[Tensor, "n m m"]]:
    """The amounts of its directions that come nearest to each target, with none negative.

    It also returns the inverse Gram matrix of the directions in use, with zeros for the others, so that
    `amounts = inverse @ directions @ target`. With so few directions, every subset can be tried.
    """
    gram = (directions @ directions.mT).cpu().double()
    overlaps = (directions @ targets[..., None]).cpu().double()
    sizes = gram.diagonal(dim1=1, dim2=2)
    best = torch.zeros_like(gram)
    best_gain = gram.new_zeros(len(gram))
    for subset in list(product((False, True), repeat=gram.shape[1]))[1:]:
        used = torch.tensor(subset) & (sizes > 0)
        mask = used[:, :, None] & used[:, None]
        diagonal = torch.where(used, _RIDGE * sizes, 1.0).diag_embed()
        inverse = torch.linalg.inv_ex(gram * mask + diagonal).inverse * mask
        amounts = inverse @ overlaps
        gain = (amounts * overlaps).sum((1, 2))  # the fall in the squared error
        better = (amounts >= 0).all(1)[:, 0] & (gain > best_gain)
        best[better] = inverse[better]
        best_gain[better] = gain[better]
    amounts = (best @ overlaps)[..., 0]
    return amounts.to(targets.dtype).to(targets.device), best.to(targets.dtype).to(targets.device)
