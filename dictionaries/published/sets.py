"""Published dictionaries of sublayers, from any sources, as one checked set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from sae_lens import SAE

from dictionaries.coders import Coder
from dictionaries.language_model import LanguageModel
from dictionaries.manifest import ModelRecord
from dictionaries.published import loading, sites
from dictionaries.published.circuit_tracer import MappedCoder
from dictionaries.published.sources import Found


@dataclass(frozen=True)
class CoderSet:
    """Each sublayer has at most one."""

    saes: Sequence[loading.Named] = ()
    mapped: Sequence[MappedCoder] = ()

    @classmethod
    def of(cls, found: Sequence[Found]) -> "CoderSet":
        saes = [item for item in found if not isinstance(item, MappedCoder)]
        result = cls(saes, [item for item in found if isinstance(item, MappedCoder)])
        if others := [name for name, sae in saes if not loading.is_of_a_sublayer(sae)]:
            hook = dict(saes)[others[0]].cfg.metadata.hook_name
            sites.layer_of(hook, others[0])  # it refuses a hook that is of neither
            raise ValueError(
                f"{others[0]} is of the residual stream, and others are of sublayers. A graph has one or the "
                "other: choose among them as RELEASE:PATTERN or FOLDER:PATTERN"
            )
        names: dict[object, str] = {}
        for name, coder in result._named(centres=False, dtype=torch.float32):
            if coder.sublayer in names:
                raise ValueError(
                    f"{names[coder.sublayer]} and {name} are both for {coder.sublayer}: give one for each "
                    "sublayer (choose among them as RELEASE:PATTERN or FOLDER:PATTERN)"
                )
            names[coder.sublayer] = name
        for name, sae in saes:
            loading.check_decoder(sae.requires_grad_(False), "it", name)
        return result

    def coders(self, centres: bool = True, dtype: torch.dtype = torch.float32) -> list[Coder]:
        """In the order in which their sublayers write."""
        return sorted((coder for _, coder in self._named(centres, dtype)), key=lambda coder: coder.sublayer)

    @property
    def modules(self) -> list[SAE]:
        return [sae for _, sae in self.saes]

    def model(self, source: str) -> ModelRecord:
        """Its sizes are checked dictionary by dictionary, since the heads' values may have another."""
        n_layers = max(coder.features.reach.stop for coder in self.coders())
        return sites.model_of(self.modules, [file.model_name for file in self.mapped], n_layers, 0, source)

    def fingerprint(self) -> str:
        """A hash of what they compute. Graphs store it, so what is hashed here must never change."""
        digest = hashlib.sha256(
            repr([(*one.sublayer, one.reads, one.writes) for one in self.coders()]).encode()
        )
        by_depth = {sites.coder_of(sae, name, True).sublayer.depth: sae for name, sae in self.saes}
        digest.update(loading.fingerprint(dict(sorted(by_depth.items()))).encode())
        for file in sorted(self.mapped, key=lambda file: file.coder.sublayer):
            digest.update(file.layer.digest())
        return digest.hexdigest()[:32]

    def check_sizes(self, model: LanguageModel) -> None:
        sizes = [(sae.cfg.d_in, sae.W_dec.shape[-1]) for sae in self.modules]
        sizes += [(len(file.layer.b_dec),) * 2 for file in self.mapped]
        for (name, coder), (d_in, d_out) in zip(self._named(False, model.dtype), sizes, strict=True):
            widths = model.layout(coder.sites, 1).widths
            if coder.sublayer.kind == "mlp" and not model.n_neurons:
                raise ValueError(
                    f"{name} is for an MLP, and {model.name or 'the model'} has none: use another"
                )
            if len(coder.features.reach) > 1 and coder.writes == "raw" and model.has_post_norms:
                raise ValueError(
                    f"{name} predicts several MLPs before their post-norms: choose one of hook_mlp_out"
                )
            if (d_in, d_out) != (widths[coder.input], widths[coder.output]):
                raise ValueError(
                    f"{name} takes {d_in} numbers and gives {d_out}, where {model.name or 'the model'} has "
                    f"{widths[coder.input]} and {widths[coder.output]}: use the model that it is for"
                )

    def _named(self, centres: bool, dtype: torch.dtype) -> list[tuple[str, Coder]]:
        found = [(name, sites.coder_of(sae, name, centres)) for name, sae in self.saes]
        mapped = (
            (file.name, replace(file.coder, features=replace(file.layer, dtype=dtype)))
            for file in self.mapped
        )
        return [*found, *mapped]
