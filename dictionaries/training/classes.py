"""Splitting tokens' directions into classes that many tokens share, with a small TopK SAE."""

from dataclasses import replace
from itertools import count, islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries import seeds
from dictionaries.manifest import Settings
from dictionaries.progress import progress
from dictionaries.team import Team
from dictionaries.tokens.calibration import Classes
from dictionaries.tokens.features import TokenFeatures
from dictionaries.training import starts
from dictionaries.training.recipe import Recipe
from dictionaries.training.whitening import partial_whitening

_MOST_CLASSES = 768
_TOKENS_A_CLASS = 16  # at least, on average
_CLASSES_A_TOKEN = 6
_PASSES = 12
_MOST_STEPS = 600
_BATCH = 512
_CHUNK = 1024
_RIDGE = 1e-3


def train_classes(features: TokenFeatures, tokens: Int[Tensor, "token"], seed: int) -> Classes:
    """The SAE reads one summary of each token. Its decoders, for every layer and side, are fitted after."""
    model = features.model
    chunks = tokens.to(model.device).split(_CHUNK)
    sample = tokens[:: -(-len(tokens) // _CHUNK)].to(model.device)
    # Each layer counts alike, though residuals grow from one to the next.
    mix = features.directions(sample).square().sum(-1).mean(0).clamp(min=1e-12).rsqrt()
    summaries = torch.cat([torch.einsum("tsld,sl->td", features.directions(chunk), mix) for chunk in chunks])

    width = max(2, min(_MOST_CLASSES, len(tokens) // _TOKENS_A_CLASS))
    k = max(1, min(_CLASSES_A_TOKEN, width // 4))
    encoder, offset = _train_encoder(features, summaries.float(), width, k, seed)
    like = summaries[0]
    classes = Classes(mix, encoder.to(like), offset.to(like), torch.tensor(k), like.new_ones(width), like[:0])
    members, amounts = classes.encode(summaries)
    peak = like.new_full((width,), 1e-6).scatter_reduce_(0, members.flatten(), amounts.flatten(), "amax")
    amounts = amounts / peak[members]

    gram = _RIDGE * torch.eye(width).to(like)
    moments = like.new_zeros(width, 2 * model.n_layers * model.d_model)
    for chunk, of_chunk, sizes in zip(chunks, members.split(_CHUNK), amounts.split(_CHUNK), strict=True):
        dense = like.new_zeros(len(chunk), width).scatter_(1, of_chunk, sizes)
        gram += dense.T @ dense
        moments += dense.T @ features.directions(chunk).flatten(1)
    decoder = torch.linalg.solve(gram, moments).unflatten(1, (2, model.n_layers, -1)).permute(1, 2, 0, 3)
    return replace(classes, peak=peak, decoder=decoder.contiguous())


def _train_encoder(
    features: TokenFeatures, summaries: Float[Tensor, "token d_model"], width: int, k: int, seed: int
) -> tuple[Float[Tensor, "d_model class"], Float[Tensor, "class"]]:
    n_steps = max(40, min(_MOST_STEPS, _PASSES * len(summaries) // _BATCH))
    settings = Settings("sparse-topk", width, k, 0, seed, _PASSES, _BATCH, learning_rate=4e-3, decay=0.0)
    recipe = Recipe(features.model, "sae", settings, n_steps)
    whitening = partial_whitening(summaries.cpu()[None])
    whitened = whitening.to(summaries.device)(summaries[None])
    sae = recipe.blank(range(1, 2))
    generator = seeds.generator(seed, "classes")
    starts.from_examples(sae, whitened.cpu(), k, generator)
    trainer = recipe.trainer(sae, range(1, 2), Team())
    order = (row for _ in count() for row in torch.randperm(len(summaries), generator=generator).tolist())
    with progress("Finding classes", n_steps * _BATCH) as bar:
        for _ in range(n_steps):
            with torch.enable_grad():
                trainer.step(whitened[0, list(islice(order, _BATCH))])
            bar.update(_BATCH)
    trained = recipe.finished(sae.to("cpu"), whitening)
    return trained.W_enc.data, (trained.b_enc - trained.b_dec @ trained.W_enc).data
