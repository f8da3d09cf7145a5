"""Whole training runs on residuals that are sums of known features."""

import pytest
import torch
from torch.nn.functional import normalize

from dictionaries import Dictionaries
from dictionaries.corpus.sources import Sources
from dictionaries.training.plan import Request
from dictionaries.training.run import train_dictionaries

N_LAYERS, D_MODEL, VOCABULARY = 3, 128, 4000
PASSING = LASTING = 24  # planted in each layer: there alone, and from there on


class Planted:
    """Stands in for a model. A token's residuals hold up to one passing and one lasting feature a layer."""

    name, fingerprint, n_layers, d_model, centred, context = "planted", "0", N_LAYERS, D_MODEL, False, 16
    weights, revision, identity = ("float32:0",), "", "0"
    bos, n_tokens, device = 0, VOCABULARY, torch.device("cpu")
    dtype = torch.float32

    def __init__(self):
        self.settings = {}
        generator, n = torch.Generator().manual_seed(0), PASSING + LASTING
        chosen = torch.randint(PASSING, (N_LAYERS, VOCABULARY, 2), generator=generator) + torch.tensor(
            [0, PASSING]
        )
        sizes = 3 * torch.rand(chosen.shape, generator=generator)
        sizes[sizes < 0.6] = 0
        self.activations = torch.zeros(N_LAYERS, VOCABULARY, n).scatter(
            2, chosen, sizes
        )  # born, token, feature
        # A lasting feature turns a little from layer to layer.
        steps = normalize(torch.randn(N_LAYERS, N_LAYERS, n, D_MODEL, generator=generator), dim=-1)
        self.directions = normalize(steps[:, :1] + 0.3 * steps.cumsum(1), dim=-1)  # born, layer, feature
        born, layer, feature = torch.meshgrid(*map(torch.arange, self.directions.shape[:3]), indexing="ij")
        self.present = (born == layer) | ((born < layer) & (feature >= PASSING))
        self.residuals = torch.einsum(
            "btf,blfd->tld", self.activations, self.directions * self.present[..., None]
        )

    text_starts_with_bos = True

    def in_precision(self, precision):
        return self

    def embeddings(self, tokens):
        return self.residuals[tokens, 0]

    def logits_among(self, last, tokens):
        return self.logits(last)[:, tokens]

    def reader(self, length, sites):
        return lambda tokens: {site: self.residuals[tokens, site.block - 1] for site in sites}

    def width(self, site):
        return D_MODEL

    def written(self, site, directions):
        return directions

    def logits(self, last):
        return torch.zeros(*last.shape[:-1], VOCABULARY)

    def direct_logits(self, directions):
        return self.logits(directions)

    def spelling(self, token):
        return b"%d" % token


def trained(model, folder, kind, tokens, width, k):
    request = Request(kind, "quick", "sparse-topk", Sources(), (), tokens, width, k, 16, 0, 1.0)
    train_dictionaries(model, folder / "dicts", request)
    layers = {member.layer: member for member in Dictionaries.load(folder / "dicts")._members}
    return layers, [own.encode(model.residuals[:, layer - 1]) for layer, own in layers.items()]


def correlations(planted, latents):
    return normalize(planted - planted.mean(0), dim=0).T @ normalize(latents - latents.mean(0), dim=0)


def test_saes_find_every_feature_again_in_each_layer_that_it_is_in(tmp_path):
    model = Planted()
    layers, latents = trained(model, tmp_path, "sae", 70_000, width=192, k=4)
    for born, layer in torch.triu_indices(N_LAYERS, N_LAYERS).T.tolist():
        there = model.present[born, layer]
        best, latent = correlations(model.activations[born][:, there], latents[layer]).max(1)
        decoders = layers[layer + 1].decoder(latent, layer + 1)
        cosines = torch.cosine_similarity(decoders, model.directions[born, layer][there])
        assert ((best > 0.9) & (cosines > 0.9)).double().mean() >= 0.9


def test_a_crosscoder_gives_a_lasting_feature_one_latent(tmp_path):
    model, width = Planted(), 96
    layers, latents = trained(model, tmp_path, "crosscoder", 100_000, width, k=2)
    for born in range(N_LAYERS):
        alike = correlations(model.activations[born], torch.cat(latents, dim=1))
        best, latent = alike.max(1)
        found = (best > 0.9) & (latent // width == born)
        assert found.double().mean() >= 0.9
        assert ((alike[PASSING:] > 0.5).sum(1) == 1).double().mean() >= 0.9  # no later layer has it again
        own = layers[born + 1].decoder(latent[found] % width, born + 1)
        for layer in range(born, N_LAYERS):
            decoders = layers[born + 1].decoder(latent[found] % width, layer + 1) / own.norm(
                dim=1, keepdim=True
            )
            expected = (model.directions * model.present[..., None])[born, layer][found]
            assert (decoders - expected).norm(dim=1).max() == pytest.approx(0, abs=0.25)
