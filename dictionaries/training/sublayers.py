"""Training a dictionary for each sublayer: what is cached for it, and the sae_lens object that it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from sae_lens import SAE, TrainingSAE
from torch import Tensor

from dictionaries.architectures.transcoder import TrainingTranscoder, TranscoderTrainingConfig
from dictionaries.corpus.layout import Layout
from dictionaries.dictionary import centre
from dictionaries.language_model import LanguageModel
from dictionaries.published.loading import for_inference
from dictionaries.sites import Place, Site, Sublayer
from dictionaries.storage import folder
from dictionaries.storage.manifest import AttentionKind
from dictionaries.training.recipe import Recipe
from dictionaries.training.whitening import Whitening

_PLACES: dict[str, Sequence[Place]] = {
    "mlp": ("normalised", "write"),
    "sae": ("write",),
    "mtc": ("normalised", "write", "pattern"),
    "heads": (),
}


def training_layout(
    model: LanguageModel, attention: AttentionKind, length: int, blocks: Sequence[int]
) -> Layout:
    sites = []
    for block in blocks:
        sites += [Site(Sublayer(block, "attention"), place) for place in _PLACES[attention]]
        sites += [Site(Sublayer(block, "mlp"), place) for place in _PLACES["mlp"] if model.n_neurons]
    if not sites:
        lacks = "MLPs: choose --attention sae or mtc" if model.n_layers else "blocks: use another"
        raise ValueError(f"there is nothing to train, because {model.name or 'the model'} has no {lacks}")
    return model.layout(sites, length)


@dataclass(frozen=True)
class SublayerRecipe(Recipe):
    """What `Recipe` calls layers are here the columns of the cache that one dictionary trains on."""

    layout: Layout = field(kw_only=True)
    attention: AttentionKind = field(kw_only=True)

    @property
    def sublayers(self) -> dict[range, Sublayer]:
        every = dict.fromkeys(site.sublayer for site in self.layout.widths)
        return {self.layout.span(s for s in self.layout.widths if s.sublayer == one): one for one in every}

    @property
    def parts(self) -> dict[str, range]:
        return {folder.name_of(sublayer): columns for columns, sublayer in self.sublayers.items()}

    def n_whitened(self, layers: range) -> int:
        return min(2, len(layers))

    def sequence_rows(self, layers: range) -> int:
        return self.settings.context - 1 if len(layers) > 2 else 1

    def blank(self, layers: range) -> TrainingSAE:
        block, kind = self.sublayers[layers]
        output = f"blocks.{block}.hook_{'mlp' if kind == 'mlp' else 'attn'}_out"
        if len(layers) == 1:
            sae = super().blank(range(1, 2))
            sae.cfg.metadata.hook_name = output
            return sae
        metadata = self.metadata()
        metadata.hook_name = f"blocks.{block}.ln{2 if kind == 'mlp' else 1}.hook_normalized"
        metadata.hook_name_out = output
        config = TranscoderTrainingConfig(
            d_in=self.model.d_model,
            d_sae=self.settings.width,
            d_out=self.model.d_model,
            k=self.settings.k,
            n_heads=self.model.n_heads * (kind == "attention"),
            metadata=metadata,
        )
        return TrainingTranscoder(config)

    @torch.no_grad()
    def finished(self, trained: TrainingSAE, whitening: Whitening) -> SAE:
        if not isinstance(trained, TrainingTranscoder):
            return super().finished(trained, whitening)
        whitening.fold_into(trained)
        sae = for_inference(trained)
        for weight in (sae.W_enc.T, sae.W_dec, sae.b_dec) if self.model.centred else ():
            weight.copy_(centre(weight))  # training never sees the all-ones direction
        sizes: Float[Tensor, "width"] = sae.W_dec.norm(dim=1)
        if sae.cfg.n_heads:  # a feature's largest head then has a positive weight
            signs = sae.head_mix.gather(1, sae.head_mix.abs().argmax(1, keepdim=True)).sign()
            sae.head_mix *= signs * sizes[:, None]
            sae.W_dec *= signs / sizes[:, None].clamp(min=torch.finfo(sizes.dtype).tiny)
        return sae
