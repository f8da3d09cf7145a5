"""Dictionaries of sublayers, written out on Hugging Face's own modules. Nothing here imports qktrace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import tiny
import torch
from write_oracle import WriteOracle, parsed


@dataclass
class Plain:
    """One dictionary as its source defines it."""

    block: int
    kind: str  # attention or mlp
    reads: str
    writes: str
    pre: Callable  # from the input to the pre-activations
    activation: Callable
    decoders: dict  # by the block that they write in
    bias: torch.Tensor
    skip: Callable | None = None
    mix: torch.Tensor | None = None

    @property
    def letter(self):
        return "t" if self.kind == "mlp" else "a"

    @property
    def word(self):
        return "mlp" if self.kind == "mlp" else "attn"


def kind_of(name):
    return "attention" if parsed(name)[1][0] in "ah" else "mlp"


def only(head, by_head):
    """The same values, whose gradient passes through one head alone."""
    if head is None:
        return by_head
    return by_head.detach().index_copy(0, torch.tensor([head]), by_head[head, None])


class TranscoderOracle(WriteOracle):
    def __init__(self, model_folder, token_ids, plains):
        super().__init__(model_folder, token_ids)
        self.plains = {(plain.block, plain.kind): plain for plain in plains}
        self.twin = None

    def stream_into(self, block, kind, seen=None):
        return self.input_of(f"L{block}:{'h0' if kind == 'attention' else 'mlp'}@1", seen)

    def gradient_at(self, block, kind, total):
        """Of a number of the real model's pass, by what that sublayer writes."""
        change = torch.zeros_like(self.clean.stream[0]).requires_grad_()
        if kind == "attention":
            seen = self.run(written={block: change})
        else:
            seen = self.run({block + 1: lambda x: x + change})
        return torch.autograd.grad(total(seen), change)[0]

    def denominator(self, norm):
        eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        return (self.centre(self.clean.inputs[norm][0]).square().mean(-1, keepdim=True) + eps).sqrt()

    def normed(self, norm, x):
        if norm is None:
            return x
        gain = norm.weight + ("Gemma" in type(norm).__name__)
        return self.centre(x) / self.denominator(norm) * gain + getattr(norm, "bias", 0)

    def places(self, block, kind, x, head=None):
        """Every place of a sublayer, for the input `x`, with patterns, norms and the MLP's slopes frozen."""
        modules = self.sublayers[block]
        own = self.blocks[block]
        clean_input = self.stream_into(block, kind)
        norm = modules.before_mlp if kind == "mlp" else getattr(own, "ln_1", None) or own.input_layernorm
        found = {
            "stream": self.centre(x) + (clean_input - self.centre(clean_input)),  # the unseen mean is held
            "normalised": self.centre(x) / self.denominator(norm),
            "normed": self.normed(norm, x),
        }
        if kind == "mlp":
            clean = self.clean.inputs[own.mlp][0]
            change = torch.einsum("poi,pi->po", self._jacobians[own.mlp], found["normed"] - clean)
            found["raw"] = own.mlp(clean) + change
        else:
            values = self.frozen(block, x).heads[block]["value"]
            found["z"] = only(head, self.clean.patterns[block] @ values).transpose(0, 1).flatten(1)
            at_zero = self.frozen(block, 0 * x).heads[block]["value"][:, 0].flatten()
            found["unbiased z"] = found["z"] - at_zero
            found["raw"] = modules.output(found["z"])
        found["write"] = self.normed(self.post_norm(block, kind), found["raw"])
        return found

    def post_norm(self, block, kind):
        return self.sublayers[block].after_mlp if kind == "mlp" else self.sublayers[block].after_attention

    def to_stream(self, plain, vectors):
        """The linear part of the way from where a dictionary writes, for vectors at every position."""
        if plain.writes.endswith("z"):
            output = self.sublayers[plain.block].output
            vectors = output(vectors) - output(0 * vectors)
        if plain.writes != "write":
            vectors = self.normed(self.post_norm(plain.block, plain.kind), vectors)
        return self.centre(vectors)

    def activations(self, plain, places, head=None):
        """By position and feature, with the clean pass's choice of active features."""
        clean = self.places(plain.block, plain.kind, self.stream_into(plain.block, plain.kind))
        is_active = plain.activation(plain.pre(clean[plain.reads])) != 0
        is_active[0] = False
        fired = plain.pre(places[plain.reads]) * is_active
        if plain.mix is None:
            return fired
        return only(head, self.clean.patterns[plain.block] @ fired * plain.mix.T[:, None]).sum(0)

    @cached_property
    def clean_activations(self):
        return {
            key: self.activations(plain, self.places(*key, self.stream_into(*key)))
            for key, plain in self.plains.items()
        }

    def listed(self, plain):
        """Which features are components. A multi-token one has to be strong here or in the twin."""
        is_active = self.clean_activations[plain.block, plain.kind] != 0
        if plain.mix is None:
            return is_active
        return is_active & (self.strongest(plain) | (self.twin or self).strongest(plain))

    def strongest(self, plain):
        sizes = self.clean_activations[plain.block, plain.kind].abs() * plain.decoders[plain.block].norm(
            dim=1
        )
        return (sizes >= sizes.topk(tiny.K).values[:, -1:]) & (sizes > 0)

    def parts(self, block, kind, x=None, head=None):
        """A sublayer's components by name, as functions of its input."""
        plain = self.plains[block, kind]
        places = self.places(block, kind, self.stream_into(block, kind) if x is None else x, head)
        activations = self.activations(plain, places, head)
        decoder = plain.decoders[block]
        listed = self.listed(plain)
        sums = {}
        if plain.mix is not None:
            sums["attn_rest"] = (activations * ~listed) @ decoder
        if plain.skip is not None:
            sums["skip"] = plain.skip(places[plain.reads])
        older = [
            self.clean_activations[key] @ other.decoders[block]
            for key, other in self.plains.items()
            if kind == other.kind and other.block < block and block in other.decoders
        ]
        predicted = (activations * listed) @ decoder + sum(sums.values()) + sum(older) + plain.bias
        sums[f"{plain.word}_error"] = places[plain.writes] - predicted
        found = {
            f"L{block}:{word}@{position}": vector
            for word, vectors in sums.items()
            for position, vector in enumerate(self.to_stream(plain, vectors))
            if position
        }
        for position, feature in listed.nonzero().tolist():
            vectors = self.to_stream(plain, activations[:, feature, None] * decoder[feature])
            found[f"L{block}:{plain.letter}{feature}@{position}"] = vectors[position]
        return found

    @cached_property
    def transcoded(self):
        return {name: vector for key in self.plains for name, vector in self.parts(*key).items()}

    def later_writes(self, name):
        """By block, what a cross-layer feature writes after its own."""
        block, unit, numbers, position = parsed(name)
        if unit != "t":
            return {}
        activation = self.clean_activations[block, "mlp"][position, numbers[0]]
        decoders = self.plains[block, "mlp"].decoders
        return {
            later: self.centre(activation * decoders[later][numbers[0]])
            for later in decoders
            if later > block
        }

    def vector(self, name, below, opened=()):
        """A component as the sublayers of block `below` find it."""
        if name not in self.transcoded:
            return self.write(name, opened=opened)
        return self.transcoded[name] + sum(
            write for block, write in self.later_writes(name).items() if block < below
        )
