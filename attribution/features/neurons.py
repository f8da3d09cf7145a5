"""What a model's neurons are driven by and promote, from its weights, and their examples after a scan."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.features.cards import Features, Labeller
from attribution.models.guard import uses_model
from attribution.models.model import Model
from attribution.models.transformer import Transformer
from dictionaries.attached import SCAN_LENGTH
from dictionaries.corpus.sources import Sources
from dictionaries.dictionary import Dictionary
from dictionaries.features.description import N_TOKENS, scan
from dictionaries.features.store import FeatureGroup, FeatureKind, FeatureStore, data_folder
from dictionaries.sites import Sublayer
from graphs import Feature
from graphs.io.atomic import write_atomically
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.names import Unit
from graphs.schema.tokens import printable

_Neuron = tuple[int, int]  # its layer and its number

_AT_A_TIME = 128  # neurons, each with a score for every token
_EMBEDDINGS = 1024  # at a time
_USUAL_NEURONS = 96  # from all layers, which show how much each token's score varies
_FIRING_SHARE = 0.02  # in a scan, a neuron fires where it is among this share of its MLP's most active


class Neurons(Features):
    """A model's neurons, with the methods of `Features`. One is named as `L2:n1331`, or as a node."""

    _expected_kind = FeatureKind.NEURON

    def __init__(self, model: Model) -> None:
        self._model = model
        self._from_weights: dict[_Neuron, dict[str, np.ndarray]] = {}

    @cached_property
    def _store(self) -> FeatureStore:  # type: ignore[override]
        model = self._model
        layers = range(model.n_layers if model.n_neurons else 0)
        widths = {FeatureGroup(FeatureKind.NEURON, layer): model.n_neurons for layer in layers}
        return FeatureStore(_folder_of(model), widths, model=model.signature)

    def search(self, text: str = "", top: int | None = 20) -> list[Feature]:
        if not self._store.described:
            raise ValueError(
                "neurons are searched by their examples: find some first, with `qktrace features "
                "--model MODEL --scan` or Tracer.scan_features. A neuron can be shown by name without that"
            )
        return super().search(text, top)

    def import_labels(self, path: str | os.PathLike[str]) -> int:
        raise ValueError("a file of labels is for dictionaries: label neurons by name (--label, set_labels)")

    def scan(self, sources: Sources, tokens: int) -> None:
        """Finds the neurons' examples in that text, or the model's own, and keeps them."""
        model = self._model
        if not self._store.widths:
            raise ValueError(f"{model.name or 'the model'} has no neurons to scan")
        mlps = [
            _MlpAsDictionary("the neurons", Sublayer(group.layer, "mlp"), "stream", "raw", model.transformer)
            for group in self._store.widths
        ]
        scan(model, mlps, self._store, min(SCAN_LENGTH, model.context), sources, tokens)
        self._columns = cache(self._store.columns)  # any that were read are of an earlier scan

    @uses_model
    def table(self, neurons: Sequence[_Neuron]) -> FeatureTable:
        """Describes these neurons, in their order."""
        if not neurons:
            return FeatureTable.joined([])
        missing = sorted(set(neurons) - self._from_weights.keys())
        for start in range(0, len(missing), _AT_A_TIME):
            batch = missing[start : start + _AT_A_TIME]
            columns = self._read_weights(batch)
            for row, neuron in enumerate(batch):
                self._from_weights[neuron] = {name: column[row] for name, column in columns.items()}
        scanned = self._store.described
        rows = [
            (self._examples(*neuron) if scanned else {}) | self._from_weights[neuron] for neuron in neurons
        ]
        given = {(neuron.layer, neuron.number): label for neuron, label in self._store.labels().items()}
        layer, index = np.array(neurons, dtype=np.int32).T
        return FeatureTable.of(
            Kind.NEURON,
            layer=layer,
            index=index,
            label=np.array([printable(given.get(neuron, "")) for neuron in neurons], dtype=np.str_),
            **{name: np.stack([row[name] for row in rows]) for name in rows[0]},
        )

    def _table(self, units: Iterable[Unit], labeller: Labeller) -> FeatureTable:
        return self.table([(layer, index) for _, layer, index in sorted(units)])

    def _examples(self, layer: int, index: int) -> dict[str, Any]:
        columns = self._columns(FeatureGroup(FeatureKind.NEURON, layer))
        return {name: column[index] for name, column in columns.items()}

    def _spelling(self, token: int) -> bytes:
        return self._model.spelling(token)

    def _read_weights(self, neurons: Sequence[_Neuron]) -> dict[str, np.ndarray]:
        """The columns of a description that the weights give."""
        count = min(N_TOKENS, self._model.n_tokens)
        drives, logits = self._scores(neurons)
        usual_drives, usual_logits = self._usual_sizes
        driving = drives.topk(count)
        promoted = logits.topk(count)
        suppressed = logits.topk(count, largest=False)
        driving_scores = driving.values / _spread(drives)
        promoted_scores = promoted.values / _spread(logits)
        columns = {
            "driving_tokens": driving.indices.int(),
            "driving_scores": driving_scores.float(),
            "driving_prominence": _prominence(driving_scores / usual_drives[driving.indices]),
            "promoted_tokens": promoted.indices.int(),
            "promoted_logits": promoted.values.float(),
            "promoted_prominence": _prominence(promoted_scores / usual_logits[promoted.indices]),
            "suppressed_tokens": suppressed.indices.int(),
            "suppressed_logits": suppressed.values.float(),
        }
        return {name: column.cpu().numpy() for name, column in columns.items()}

    def _scores(self, neurons: Sequence[_Neuron]) -> list[Float[Tensor, "neuron token"]]:
        """Each embedding through `W_in` or the gate, and each logit from `W_out`, less their means."""
        model = self._model
        transformer = model.transformer
        inputs = []
        outputs = []
        for layer, index in neurons:
            mlp = transformer.blocks[layer].mlp
            neuron = torch.tensor([index], device=model.device)
            inputs.append(mlp.norm.transposed(mlp.input_rows(neuron, of_gate=True)[0]))
            outputs.append(mlp.post_norm.linear(mlp.output_rows(neuron)[0]))
        directions = torch.nn.functional.normalize(transformer.final_norm.centre(torch.stack(outputs)), dim=1)
        drives = transformer.embedding.dot(torch.stack(inputs))[:, : model.n_tokens].div_(
            self._embedding_sizes
        )
        logits = model.direct_logits(directions)[:, : model.n_tokens]
        return [scores.sub_(scores.mean(1, keepdim=True)) for scores in (drives, logits)]

    @cached_property
    def _usual_sizes(self) -> list[Float[Tensor, "token"]]:
        """How far each token usually stands from the mean. Rare tokens top many neurons' lists by chance."""
        model = self._model
        places = np.linspace(0, model.n_layers * model.n_neurons - 1, _USUAL_NEURONS).astype(int).tolist()
        scores = self._scores([divmod(place, model.n_neurons) for place in places])
        return [_spread((table / _spread(table)).T)[:, 0] for table in scores]

    @cached_property
    def _embedding_sizes(self) -> Float[Tensor, "token"]:
        """Embeddings are compared at one size, as a norm gives them to the MLP."""
        transformer = self._model.transformer
        pieces = torch.arange(self._model.n_tokens, device=self._model.device).split(_EMBEDDINGS)
        return torch.cat(
            [transformer.final_norm.denominator(transformer.embedding(piece))[:, 0] for piece in pieces]
        )


def _spread(centred: Float[Tensor, "row column"]) -> Float[Tensor, "row 1"]:
    """Each row's root mean square."""
    return (centred.norm(dim=1, keepdim=True) / centred.shape[1] ** 0.5).clamp(
        min=torch.finfo(centred.dtype).tiny
    )


def _prominence(top_scores: Float[Tensor, "neuron token"]) -> Float[Tensor, "neuron"]:
    """The middle score of the three tokens that a label would name."""
    return top_scores[:, :3].median(1).values.float()


@dataclass(frozen=True, eq=False)
class _MlpAsDictionary(Dictionary):
    """One MLP's neurons as a scan takes them. Activations are dense, so only the largest count as firing."""

    transformer: Transformer

    @property
    def width(self) -> int:
        return self.transformer.blocks.shape.n_neurons

    @property
    def group(self) -> FeatureGroup:
        return FeatureGroup(FeatureKind.NEURON, self.layer)

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        mlp = self.transformer.blocks[self.layer].mlp
        activations = mlp.activations(mlp.forward(x)).float()
        top = activations.abs().topk(max(1, round(_FIRING_SHARE * self.width))).indices
        return torch.zeros_like(activations).scatter_(1, top, activations.gather(1, top))

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        return self.transformer.blocks[self.layer].mlp.output_rows(features)

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        mlp = self.transformer.blocks[self.layer].mlp
        return mlp.raw_bias(mlp.forward(x))


def _folder_of(model: Model) -> Path:
    """Where its neurons' examples and labels are kept.

    Earlier releases went by a sample of the weights, so a folder of theirs may have the examples of an
    edited model. Only the user's labels are taken over from it.
    """
    folder = data_folder("model-neurons", model.fingerprint)
    if not folder.exists() and data_folder("neurons", "").exists():
        labels = data_folder("neurons", model.sampled_fingerprints[0]) / "labels.json"
        if labels.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / labels.name, labels.read_bytes())
    return folder
