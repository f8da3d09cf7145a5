"""First weights. All of them are for whitened activations."""

import torch
from jaxtyping import Float
from sae_lens import SAE, TrainingSAE
from torch import Tensor
from torch.nn.functional import normalize

from dictionaries.training.recipe import FEATURE_AXES, own_weights
from dictionaries.training.whitening import Whitening

_LEAN = 0.5
_ENCODER_NORM = 0.6
_DECODER_NORM = 0.2  # of a transcoder
_OTHER_HEADS = 0.1  # their weight in a mix
_CLUSTER_ROUNDS = 8
_RIDGE = 0.02


@torch.no_grad()
def from_examples(
    sae: TrainingSAE, examples: Float[Tensor, "site n d_model"], k: int, generator: torch.Generator
) -> None:
    """Directions lean towards real residuals. All the way there, they start out alike and many die."""
    for (encoder, _, decoder), x in zip(own_weights(sae), examples, strict=True):
        noise = normalize(torch.randn(decoder.shape, generator=generator))
        leaned = x[torch.randint(len(x), (len(decoder),), generator=generator)]
        decoder.copy_(normalize(noise + _LEAN * normalize(leaned)))
        encoder.copy_(_ENCODER_NORM * decoder)
        if hasattr(sae, "threshold"):
            sae.threshold.fill_((x[:1024] @ encoder.T).topk(k).values[:, -1].mean().relu())


@torch.no_grad()
def from_pairs(sae: TrainingSAE, examples: Float[Tensor, "2 n d_model"], generator: torch.Generator) -> None:
    """A transcoder's feature leans towards a real input, and writes a little of what went with such inputs.

    Each feature of a multi-token one starts on one head.
    """
    x, target = examples
    width = len(sae.W_dec)
    noise = normalize(torch.randn(sae.W_dec.shape, generator=generator))
    encoder = normalize(noise + normalize(x[torch.randint(len(x), (width,), generator=generator)]))
    sae.W_enc.copy_(_ENCODER_NORM * encoder.T)
    sae.W_dec.copy_(_DECODER_NORM * normalize(sae.encode(x).T @ target))
    if n_heads := sae.cfg.n_heads:
        sae.head_mix.fill_(_OTHER_HEADS)[range(width), torch.arange(width) % n_heads] = 1


@torch.no_grad()
def from_neighbour(sae: TrainingSAE, whitening: Whitening, theirs: Whitening) -> None:
    """`sae` holds the weights of the layer below, whose features mostly go on. Turn them to our axes."""
    turn = (normalize(theirs.matrix[0], dim=0).T @ normalize(whitening.matrix[0], dim=0)).float()
    sae.W_enc.copy_(turn.T @ sae.W_enc)
    sae.W_dec.copy_(sae.W_dec @ turn)
    sae.b_dec.copy_(sae.b_dec @ turn)
    sae.fold_W_dec_norm()


@torch.no_grad()
def copy_features(source: SAE, wider: SAE) -> None:
    """The first features of `wider`, and its bias, become those of `source`."""
    for name, weight in source.named_parameters():
        widened = wider.get_parameter(name)
        axis = FEATURE_AXES.get(name, 0)
        widened.narrow(axis, 0, weight.shape[axis]).copy_(weight)


@torch.no_grad()
def from_errors(
    sae: TrainingSAE,
    first_new: int,
    others: Float[Tensor, "site n d_model"],
    wanted: Float[Tensor, "site m d_model"],
    generator: torch.Generator,
) -> None:
    """New features are clusters of what the old ones miss on `wanted`, read off by ridge regression.

    The new weights must be zero. `others` are residuals on which the new features should stay silent.
    """
    errors = wanted - sae(wanted.transpose(0, 1).flatten(1)).unflatten(1, (len(wanted), -1)).transpose(0, 1)
    for (encoder, bias, decoder), error, targets, other, b_dec in zip(
        own_weights(sae), errors, wanted, others, sae.b_dec.view(len(wanted), -1), strict=True
    ):
        directions, amounts = _clusters(error, len(decoder) - first_new, generator)
        x = torch.cat([targets, other]) - b_dec
        centred = x - x.mean(0)
        covariance = centred.T @ centred + _RIDGE * len(x) * torch.eye(x.shape[1])
        rows = torch.linalg.solve(covariance, centred[: len(targets)].T @ amounts).T
        # Each fires on about twice as many rows as its cluster has, by as much as lowers their error most.
        scores, members = x @ rows.T, (amounts != 0).sum(0)
        floor = scores.sort(0, descending=True).values.gather(0, (2 * members).clamp(max=len(x) - 1)[None])[0]
        active = (scores - floor).relu()
        overlap = (active[: len(targets)] * (error @ directions.T)).sum(0)
        gain = overlap / active.square().sum(0).clamp(min=1e-12)
        # Features compete by activation, so the new ones take the old ones' unit.
        unit = decoder[:first_new].norm(dim=1).median()
        decoder[first_new:] = unit * directions
        encoder[first_new:], bias[first_new:] = gain[:, None] * rows / unit, -gain * floor / unit
    if hasattr(sae, "threshold"):
        sae.threshold[first_new:] = sae.threshold[:first_new].median()


def _clusters(
    errors: Float[Tensor, "m d_model"], n: int, generator: torch.Generator
) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "m n"]]:
    """Spherical k-means: unit directions, and how much of its own direction each error has."""
    directions = normalize(errors[torch.randperm(max(len(errors), n), generator=generator)[:n] % len(errors)])
    for _ in range(_CLUSTER_ROUNDS):
        best, cluster = (errors @ directions.T).max(1, keepdim=True)
        amounts = errors.new_zeros(len(errors), n).scatter_(1, cluster, best)
        directions = normalize(amounts.T @ errors + 1e-6 * directions)
    return directions, amounts
