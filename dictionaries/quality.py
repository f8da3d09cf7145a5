"""How well dictionaries rebuild text that they were not trained on."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Int
from sae_lens import SAE
from torch import Tensor

from dictionaries.manifest import LayerQuality
from dictionaries.sampling import Batch


def unseen_positions(
    held_out: Int[Tensor, "held_out length"], trained: Int[Tensor, "trained length"]
) -> Bool[Tensor, "held_out length-1"]:
    """Which positions after BOS are new. One whose whole prefix was trained on has a residual that was."""
    shared = [(trained == sequence).cumprod(1).sum(1).max() for sequence in held_out]
    return torch.arange(1, held_out.shape[1]) >= torch.stack(shared)[:, None]


def measure(
    saes: Sequence[SAE], batches: Iterable[Batch], trained: Int[Tensor, "trained length"]
) -> tuple[tuple[LayerQuality, ...], int]:
    """The quality of each layer's SAE where the batches differ from `trained`, and on how many tokens."""
    n_layers, (d_sae, d_model) = len(saes), saes[0].W_dec.shape
    total = torch.zeros(n_layers, d_model, dtype=torch.float64)
    squares, errors = torch.zeros(2, n_layers, dtype=torch.float64)
    fired = torch.zeros(n_layers, d_sae, dtype=torch.long)
    n = 0
    for batch in batches:
        mask = unseen_positions(batch.sequences, trained).to(batch.residuals.device)
        n += int(mask.sum())
        for i, (sae, x) in enumerate(zip(saes, batch.residuals[mask].float().unbind(1), strict=True)):
            activations = sae.encode(x)
            errors[i] += (x - sae.decode(activations)).square().sum().cpu()
            fired[i] += activations.count_nonzero(0).cpu()
            x = x.cpu().double()
            total[i] += x.sum(0)
            squares[i] += x.square().sum()
    if n < 2:
        raise ValueError(
            "the corpus only repeats itself, so none of it can be held out: give more varied text"
        )
    variance = squares / n - (total / n).square().sum(1)
    quality = tuple(
        LayerQuality(
            layer=i + 1,
            variance_explained=float(1 - errors[i] / n / variance[i]),
            l0=float(fired[i].sum() / n),
            dead=float((fired[i] == 0).double().mean()),
            variance=float(variance[i]),
        )
        for i in range(n_layers)
    )
    return quality, n
