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
