"""Token features as docs/method.md defines them, from Hugging Face's forward pass and scipy's least squares.

Nothing here imports qktrace.
"""

import json
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from oracle import Oracle, StockSaes, layer_of, position_of
from safetensors.torch import load_file
from scipy.optimize import nnls
from transformers import AutoTokenizer

_STEP = 1e-4


class TokenOracle(Oracle):
    """`calibration` is a file of token features. They are fitted `first`, or else to the errors."""

    def __init__(self, model_folder, dictionaries, token_ids, calibration, first):
        self.saved = {
            name: t.double() if t.is_floating_point() else t for name, t in load_file(calibration).items()
        }
        self.first = first or dictionaries is None
        self.directions = cache(self._directions)
        self.said_after = cache(self._said_after)
        tokenizer = AutoTokenizer.from_pretrained(model_folder)
        self.encode = partial(tokenizer.encode, add_special_tokens=False)
        self.n_tokens = len(tokenizer)
        with tempfile.TemporaryDirectory() as folder:
            readable = StockSaes({}, False) if dictionaries is None else _unmarked(dictionaries, Path(folder))
            super().__init__(model_folder, readable, token_ids)

    def _directions(self, token):
        """side x layer x d_model"""
        prompt = self.ids
        runs = []
        for context, follower in zip(self.saved["contexts"], self.saved["followers"], strict=True):
            self.ids = torch.tensor([[*context, token, follower]])
            stream = self.run().stream
            runs.append(torch.stack([stream[layer][-2:] for layer in sorted(stream)[1:]], dim=1))
        self.ids = prompt
        return self.centre(torch.stack(runs).mean(0) - self.saved["mean"])

    def _said_after(self, token):
        """layer x d_model, where the model has read `Velvet t. Velvet`."""
        prompt = self.ids
        context, followers = (self.encode(text) for text in ("Note. It is called Velvet", ". Velvet"))
        self.ids = torch.tensor([[prompt[0, 0], *context, token, *followers[-4:]]])
        stream = self.run().stream
        self.ids = prompt
        return self.centre(torch.stack([stream[layer][-1] for layer in sorted(stream)[1:]]))

    def says(self, token):
        return self.said_after(token) - sum(self.said_after(i * self.n_tokens // 48) for i in range(48)) / 48

    def unembedded(self, token):
        table = self.model.get_output_embeddings().weight
        norm = self.norms[-1]
        return self.centre((table[token] - table.mean(0)) * (norm.weight + ("Gemma" in type(norm).__name__)))

    def _said(self, layer, p, error):
        best = 0.2
        found = {}
        for token in self.ids[0, 1:p].tolist():
            direction = self.says(token)[layer - 1]
            cosine = torch.cosine_similarity(direction, error, dim=0)
            if cosine >= best and torch.cosine_similarity(direction, self.unembedded(token), dim=0) >= 0.12:
                best = cosine
                found = {
                    f"L{layer}:says{token}@{p}": (error @ direction / direction.square().sum(), direction)
                }
        return found

    def classes(self, token):
        if "class_k" not in self.saved:
            return {}
        summary = (self.directions(token) * self.saved["class_mix"][..., None]).sum((0, 1))
        values = summary @ self.saved["class_encoder"] + self.saved["class_offset"]
        chosen = values.argsort(descending=True)[: self.saved["class_k"]].tolist()
        return {c: values[c] / self.saved["class_peak"][c] for c in chosen if values[c] > 0}

    def _fitted(self, layer, p, y):
        """Each token feature in `y`, by name, as an activation and a direction."""
        tokens = self.ids[0, p].item(), self.ids[0, p - 1].item()
        on, after = (self.directions(token)[side, layer - 1] for side, token in enumerate(tokens))
        at_knots = self.centre(self.saved["positions"][layer - 1])
        position = torch.tensor([np.interp(p, self.saved["knots"], column) for column in at_knots.T])
        columns = torch.stack([on, after * (p > 1), position], dim=1)
        if self.first:
            y = y - self.centre(self.saved["bias"][layer - 1]) - position
            amounts = [*nnls(columns[:, :2], y)[0], 1.0]
        else:
            amounts = nnls(columns, y)[0]
        found = {f"L{layer}:position@{p}": (amounts[2], position)}
        for side, word in enumerate(("on", "after")):
            own = columns[:, side]
            for number, share in self.classes(tokens[side]).items():
                decoder = self.centre(self.saved["class_decoder"][side, layer - 1, number])
                found[f"L{layer}:{word}c{number}@{p}"] = amounts[side] * share, decoder
                own = own - share * decoder
            found[f"L{layer}:{word}{tokens[side]}@{p}"] = amounts[side], own
        return {name: pair for name, pair in found.items() if pair[0] > 0}

    def split(self, layer, p, stream):
        """One position's components and the activations of its features, given all of its residuals."""
        x = self.centre(stream[layer])
        if self.first:
            fits = {i: self._fitted(i, p, self.centre(stream[i])) for i in range(1, layer + 1)}
            stream = {i: stream[i] - sum(a * v for a, v in fit.values()) for i, fit in fits.items()}
        found = {}
        activations = {}
        for key, vector in self.dictionaries.parts(layer, stream).items():
            name = f"L{layer}:bias@{p}" if key == "bias" else f"L{key[0]}:f{key[1]}@{p}"
            found[name] = self.centre(vector)
            if key != "bias":
                activations[name] = self.dictionaries.activations(key[0], stream[key[0]])[key[1]]
        if getattr(self.dictionaries, "saes", None) == {}:
            found[f"L{layer}:bias@{p}"] = self.centre(self.saved["bias"][layer - 1])
        fit = fits[layer] if self.first else self._fitted(layer, p, x - sum(found.values()))
        found |= {name: amount * vector for name, (amount, vector) in fit.items()}
        said = self._said(layer, p, x - sum(found.values()))
        found |= {name: amount * vector for name, (amount, vector) in said.items()}
        found[f"L{layer}:error@{p}"] = x - sum(found.values())
        return found, activations | {name: amount for name, (amount, _) in (fit | said).items()}

    def activation(self, name, change=0):
        layer = layer_of(name)
        stream = {i: x[position_of(name)] + change * (i == layer) for i, x in self.clean.stream.items()}
        return float(self.split(layer, position_of(name), stream)[1][name])

    def encoder(self, name):
        """By differences, which are exact while the same components stay active."""
        steps = _STEP * torch.eye(self.clean.stream[0].shape[1], dtype=torch.float64)
        moved = torch.tensor([self.activation(name, step) for step in steps], dtype=torch.float64)
        return self.centre((moved - self.activation(name)) / _STEP)

    def _components(self, layer):
        if layer == 0:
            return super()._components(0)
        x = self.centre(self.clean.stream[layer])
        found = {f"L{layer}:sink@0": x[0], f"L{layer}:bias@0": 0 * x[0]}
        for p in range(1, len(x)):
            found |= self.split(layer, p, {i: own[p] for i, own in self.clean.stream.items()})[0]
        return found


def _unmarked(dictionaries, folder):
    """A copy that stock sae_lens opens."""
    shutil.copytree(dictionaries, folder, dirs_exist_ok=True)
    for path in folder.glob("*/cfg.json"):
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {"architecture": config["architecture"].rpartition(":")[2]}))
    return folder
