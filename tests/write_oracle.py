"""Heads' and neurons' writes, worked out with Hugging Face's own modules. Nothing here imports qktrace."""

import re
from typing import NamedTuple

import tiny
import torch
from oracle import Oracle, StockSaes


class Sublayers(NamedTuple):
    """One block's modules. A norm that the family lacks is `None`."""

    output: torch.nn.Module
    after_attention: torch.nn.Module | None
    before_mlp: torch.nn.Module | None
    down: torch.nn.Module
    after_mlp: torch.nn.Module | None


def child(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def parsed(name):
    """The layer, the kind, its numbers and the position."""
    layer, unit, position = re.fullmatch(r"L(\d+):(.*)@(\d+)", name).groups()
    return int(layer), re.sub(r"\d", "", unit), [int(n) for n in re.findall(r"\d+", unit)], int(position)


class WriteOracle(Oracle):
    def __init__(self, model_folder, token_ids):
        super().__init__(model_folder, StockSaes({}, False), token_ids)
        self.parallel = getattr(self.model.config, "use_parallel_residual", False)
        self.sublayers = []
        for block, attention in zip(self.blocks, self.attentions, strict=True):
            after_mlp = child(block, "post_feedforward_layernorm")
            middle = child(block, "ln_2", "post_attention_layernorm")
            self.sublayers.append(
                Sublayers(
                    output=child(attention, "c_proj", "dense", "o_proj"),
                    after_attention=middle if after_mlp else None,
                    before_mlp=child(block, "pre_feedforward_layernorm") if after_mlp else middle,
                    down=child(block.mlp, "c_proj", "dense_4h_to_h", "down_proj"),
                    after_mlp=after_mlp,
                )
            )

    def held(self, norm, x, position):
        """A norm with its denominator as it is in the clean pass."""
        if norm is None:
            return x
        eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        denominator = (self.centre(self.clean.inputs[norm][0, position]).square().mean() + eps).sqrt()
        gain = norm.weight + ("Gemma" in type(norm).__name__)
        return self.centre(x) / denominator * gain + getattr(norm, "bias", 0)

    def input_of(self, name, seen=None):
        """The stream that a component's sublayer reads."""
        layer, kind, _, _ = parsed(name)
        seen = seen or self.clean
        if kind.startswith("h"):
            return seen.stream[layer]
        return seen.inputs[self.sublayers[layer].before_mlp or self.blocks[layer].mlp][0]

    def write(self, name, x=None, opened=()):
        """A component, from its sublayer's input `x`, with patterns and norms frozen."""
        layer, kind, numbers, position = parsed(name)
        if kind in ("token", "position"):
            return self.components[name]
        modules = self.sublayers[layer]
        if kind.startswith("h"):
            values = (self.clean if x is None else self.frozen(layer, x)).heads[layer]["value"]
            values = values - self.clean.heads[layer]["value"][:, :1]
            weights = torch.zeros(tiny.N_HEADS, values.shape[1], dtype=values.dtype)
            cell = numbers[0], (numbers[1] if kind == "hk" else slice(None))
            weights[cell] = self.clean.patterns[layer][:, position][cell]
            inner = (weights[:, :, None] * values).sum(1).flatten()
            linear, norm = modules.output, modules.after_attention
        else:
            x = self.input_of(name) if x is None else x
            inner = self._neurons(layer, self.held(modules.before_mlp, x[position], position))
            included = torch.full_like(inner, kind != "n")
            included[numbers] = 1
            if kind == "mlp_rest":
                neurons = (parsed(other) for other in opened)
                included[[n[0] for *at, n, p in neurons if (*at, p) == (layer, "n", position)]] = 0
            inner = inner * included
            linear, norm = modules.down, modules.after_mlp
        return self.centre(self.held(norm, linear(inner) - linear(0 * inner), position))

    def sources(self):
        """For each block's input, what came from each token after the first: token x position x d_model."""
        x = self.clean.stream[0]
        parts = torch.zeros(len(x) - 1, *x.shape, dtype=x.dtype)
        for position, part in enumerate(parts, 1):
            part[position] = self.components[f"L0:token@{position}"]
        found = [parts]
        for layer in range(tiny.N_LAYERS - 1):
            middle = parts + torch.stack([self._through_heads(layer, *part) for part in enumerate(parts, 1)])
            read = parts if self.parallel else middle
            found.append(parts := middle + torch.stack([self._through_mlp(layer, part) for part in read]))
        return [self.centre(parts) for parts in found]

    def _linear(self, norm, part):
        """What a part of a norm's input adds to its output at every position."""
        rows = enumerate(part)
        return torch.stack([self.held(norm, x, p) - self.held(norm, 0 * x, p) for p, x in rows])

    def _through_heads(self, layer, position, part):
        modules = self.sublayers[layer]
        values, at_zero = (self.frozen(layer, x).heads[layer]["value"] for x in (part, 0 * part))
        z = self.clean.patterns[layer] @ (values - at_zero)
        resting = (self.clean.heads[layer]["value"] - at_zero)[:, 0]
        z[:, position] += self.clean.patterns[layer][:, position, :1] * resting
        z = z.transpose(0, 1).flatten(1)
        return self._linear(modules.after_attention, modules.output(z) - modules.output(0 * z))

    def _through_mlp(self, layer, part):
        """Each neuron's activation is shared out as its pre-activations are, and evenly between two."""
        modules, mlp = self.sublayers[layer], self.blocks[layer].mlp
        if modules.before_mlp is None and modules.after_mlp is None:
            return 0 * part

        def pre_activations(x):
            names = "c_fc", "dense_h_to_4h", "gate_proj", "up_proj", "gate_up_proj"
            return torch.cat([getattr(mlp, name)(x) for name in names if hasattr(mlp, name)], dim=-1)

        whole = self.input_of(f"L{layer}:mlp@0")
        normed = whole if modules.before_mlp is None else modules.before_mlp(whole)
        neurons = self._neurons(layer, normed)
        added = pre_activations(self._linear(modules.before_mlp, part)) - pre_activations(0 * part)
        inner = neurons * (added / pre_activations(normed)).view(len(part), -1, neurons.shape[1]).mean(1)
        return self._linear(modules.after_mlp, modules.down(inner) - modules.down(0 * inner))

    def born_in(self, name, seen):
        """The tensor of a pass whose gradient is that of a component."""
        layer, kind, _, _ = parsed(name)
        if kind in ("token", "position"):
            return seen.stream[0]
        if kind.startswith("h") and not self.parallel:
            return seen.inputs[self.sublayers[layer].before_mlp or self.blocks[layer].mlp]
        return seen.stream[layer + 1]

    def _neurons(self, layer, normed):
        found = []
        with self.sublayers[layer].down.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
            self.blocks[layer].mlp(normed)
        return found[0]
