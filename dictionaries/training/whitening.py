"""The space that dictionaries are trained in."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from sae_lens import SAE, Transcoder
from torch import Tensor

from dictionaries.architectures.crosscoder import Crosscoder

_POWER = 1 / 8


@dataclass(frozen=True)
class Whitening:
    """`z = (x - mean) @ matrix` and `x = z @ inverse + mean`, for each site. In float64, on the CPU."""

    mean: Float[Tensor, "site d_model"]
    matrix: Float[Tensor, "site d_model d_model"]
    inverse: Float[Tensor, "site d_model d_model"]

    def to(self, device: torch.device) -> "Whitening":
        return Whitening(*(part.float().to(device) for part in vars(self).values()))

    def __call__(self, x: Float[Tensor, "site n d_model"]) -> Float[Tensor, "site n d_model"]:
        return (x - self.mean.to(x)[:, None]) @ self.matrix.to(x)

    def reversed(self) -> "Whitening":
        return Whitening(-(self.mean[:, None] @ self.matrix)[:, 0], self.inverse, self.matrix)

    def fold_into(self, sae: SAE) -> None:
        """An SAE of whitened activations becomes one of activations as they come."""
        parts = vars(self).values()
        by_site = isinstance(sae, Crosscoder | Transcoder)
        sae.fold_activation_whitening(*(part if by_site else part[0] for part in parts))


def partial_whitening(activations: Float[Tensor, "site n d_model"]) -> Whitening:
    """Covariance to the power -1/8, scaled to unit variance a coordinate.

    A few directions hold most of a residual's variance, and a raw loss spends the dictionary on them.
    Whitening in full would spend it on the faintest directions instead.
    """
    variances, axes = torch.linalg.eigh(torch.stack([x.double().T.cov() for x in activations]))
    variances = variances.maximum(1e-4 * variances.mean(1, keepdim=True)).clamp(min=1e-12)
    gains = (variances**-_POWER / (variances ** (1 - 2 * _POWER)).mean(1, keepdim=True).sqrt())[:, None]
    return Whitening(activations.mean(1).double(), axes * gains, (axes / gains).mT.contiguous())
