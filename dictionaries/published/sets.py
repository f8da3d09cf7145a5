"""Published dictionaries of sublayers, from any sources, as one checked set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from sae_lens import SAE

from dictionaries.language_model import LanguageModel
from dictionaries.published import directory, hooks, loading
from dictionaries.published.circuit_tracer import MappedCoder
from dictionaries.published.sources import Found
from dictionaries.sites import Sublayer
from dictionaries.splitting import Coder
from dictionaries.storage.manifest import ModelRecord


@dataclass(frozen=True)
class CoderSet:
    """Each sublayer has at most one."""

    saes: Sequence[loading.Named] = ()
    mapped: Sequence[MappedCoder] = ()

    @classmethod
    def of(cls, found: Sequence[Found]) -> "CoderSet":
        saes = [item for item in found if not isinstance(item, MappedCoder)]
        result = cls(saes, [item for item in found if isinstance(item, MappedCoder)])
        for other in (named for named in saes if not loading.is_of_a_sublayer(named.sae)):
            hooks.layer_of(
                other.sae.cfg.metadata.hook_name, other.name
            )  # it refuses a hook that is of neither
            raise ValueError(
                f"{other.name} is of the residual stream, and others are of sublayers. A graph has one or "
                "the other: choose among them as RELEASE:PATTERN or FOLDER:PATTERN"
            )
        names: dict[object, str] = {}
        for name, coder in result._named(centres=False, dtype=torch.float32):
            if coder.sublayer in names:
                raise ValueError(
                    f"{names[coder.sublayer]} and {name} are both for {coder.sublayer}: give one for each "
                    "sublayer (choose among them as RELEASE:PATTERN or FOLDER:PATTERN)"
                )
            names[coder.sublayer] = name
        return result

    def coders(self, centres: bool = True, dtype: torch.dtype = torch.float32) -> list[Coder]:
        """In the order in which their sublayers write."""
        return sorted((coder for _, coder in self._named(centres, dtype)), key=lambda coder: coder.sublayer)

    @property
    def modules(self) -> list[SAE]:
        return [named.sae for named in self.saes]

    def l0(self) -> dict[int, float]:
        """By depth, for those that state it."""
        stated = {self._sublayer(named).depth: named.sae.cfg.metadata.l0 for named in self.saes}
        return {depth: l0 for depth, l0 in stated.items() if l0}

    def neuronpedia_ids(self, source: str) -> dict[Sublayer, str | None]:
        """A set of circuit-tracer's has none of its own, but sae_lens's directory may list its repository."""
        listed = (
            (name for name, release in directory.releases().items() if release.repo_id == source)
            if self.mapped
            else ()
        )
        entries = (entry for name in listed for entry in directory.entries(name))
        found = {entry.place: entry.neuronpedia for entry in entries if isinstance(entry.place, Sublayer)}
        return found | {self._sublayer(named): named.sae.cfg.metadata.neuronpedia_id for named in self.saes}

    def model(self, source: str) -> ModelRecord:
        """Its sizes are checked dictionary by dictionary, since the heads' values may have another."""
        n_layers = max(coder.features.reach.stop for coder in self.coders())
        return hooks.model_of(self.modules, [file.model_name for file in self.mapped], n_layers, 0, source)

    def fingerprint(self) -> str:
        """A hash of what they compute. Graphs store it, so what is hashed here must never change."""
        digest = hashlib.sha256(
            repr([(*one.sublayer, one.reads, one.writes) for one in self.coders()]).encode()
        )
        by_depth = {self._sublayer(named).depth: named for named in self.saes}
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

    @staticmethod
    def _sublayer(named: loading.Named) -> Sublayer:
        return hooks.coder_of(named.sae, named.name, True).sublayer

    def _named(self, centres: bool, dtype: torch.dtype) -> list[tuple[str, Coder]]:
        found = [(named.name, hooks.coder_of(named.sae, named.name, centres)) for named in self.saes]
        mapped = (
            (file.name, replace(file.coder, features=replace(file.layer, dtype=dtype)))
            for file in self.mapped
        )
        return [*found, *mapped]
