"""Hugging Face's own modules, called one by one so that each receiver can read a stream of its own.

Nothing here imports qktrace.
"""

from contextlib import ExitStack
from functools import partial

import tiny
import torch
from oracle import stock_model
from write_oracle import child

SIDES = "qkv"


class Wired:
    def __init__(self, folder):
        self.model = stock_model(folder, "eager")
        self.parallel = getattr(self.model.config, "use_parallel_residual", False)
        self.blocks = [module for module in self.model.modules() if hasattr(module, "mlp")]
        self.attentions = [m for m in self.model.modules() if type(m).__name__.endswith("Attention")]

    def run(self, ids, read=None, write=None, embeddings=None):
        """The logits before any cap, and all that was computed, by name.

        `write(name, value, seen)` may change `L1:stream`, `L1:z`, `L1:neurons` or `L1:mlp`.
        `read(receiver, stream, seen)` may change what `1.2<q>`, `L1:mlp` or `logits` reads.
        """
        read = read or (lambda receiver, stream, seen: stream)
        seen = {}

        def written(name, value):
            seen[name] = value if write is None else write(name, value, seen)
            return seen[name]

        x, calls = self._calls(ids)
        x = seen["embeddings"] = x if embeddings is None else embeddings
        for layer, block in enumerate(self.blocks):
            x = written(f"L{layer}:stream", x)
            heads = [
                self._head(layer, head, calls[layer], [read(f"{layer}.{head}<{s}>", x, seen) for s in SIDES])
                for head in range(tiny.N_HEADS)
            ]
            z = written(f"L{layer}:z", torch.stack(heads, dim=1))
            middle = x + written(f"L{layer}:attention", self.attention_write(layer, z))
            before, after = self._mlp_norms(block)
            down = child(block.mlp, "c_proj", "dense_4h_to_h", "down_proj")
            with down.register_forward_pre_hook(lambda _, given, n=layer: written(f"L{n}:neurons", given[0])):
                raw = block.mlp(before(read(f"L{layer}:mlp", x if self.parallel else middle, seen)))
            x = middle + written(f"L{layer}:mlp", after(raw))
        x = read("logits", written(f"L{len(self.blocks)}:stream", x), seen)
        final_norm = child(self.model.base_model, "ln_f", "final_layer_norm", "norm")
        return self.model.get_output_embeddings()(final_norm(x)), seen

    def attention_write(self, layer, z):
        raw = self._output(layer)(z.flatten(-2))
        return self._post_norm(layer)(raw) if self._post_norm(layer) else raw

    def head_writes(self, layer, z):
        """They add up to attention's write. A post-norm is held at its denominator, and biases are shared."""
        output = self._output(layer)
        parts = torch.stack([output((z * alone[:, None]).flatten(-2)) for alone in torch.eye(tiny.N_HEADS)])
        parts = parts - output(0 * z.flatten(-2))
        if self._post_norm(layer):
            parts = parts * self.attention_write(layer, z) / output(z.flatten(-2))
        return parts + (self.attention_write(layer, z) - parts.sum(0)) / tiny.N_HEADS

    def writes(self, seen):
        """By source, of all that has been computed."""
        found = {"embeddings": seen["embeddings"]}
        for layer in range(tiny.N_LAYERS):
            if f"L{layer}:z" in seen:
                found |= {
                    f"{layer}.{h}": w for h, w in enumerate(self.head_writes(layer, seen[f"L{layer}:z"]))
                }
            if f"L{layer}:mlp" in seen:
                found[f"L{layer}:mlp"] = seen[f"L{layer}:mlp"]
        return found

    def reads(self, receiver, source):
        """Of a source that has been computed."""
        return not (self.parallel and receiver == f"L{source.partition('.')[0]}:mlp")

    def keeping(self, ids, twin, edges):
        """The logits when every other edge carries the twin's write."""
        donors = self.writes(self.run(twin)[1])

        def read(receiver, stream, seen):
            own = self.writes(seen)
            outside = [s for s in own if self.reads(receiver, s) and f"{s}->{receiver}" not in edges]
            return stream + sum(donors[source] - own[source] for source in outside)

        return self.run(ids, read)[0]

    def _calls(self, ids):
        """The embeddings, and how the model calls each attention."""
        calls = []
        first = []
        with ExitStack() as hooks:
            hooks.enter_context(
                self.blocks[0].register_forward_pre_hook(lambda _, given: first.append(given[0]))
            )
            for attention in self.attentions:
                hook = attention.register_forward_pre_hook(
                    lambda _, *call: calls.append(call), with_kwargs=True
                )
                hooks.enter_context(hook)
            self.model(torch.tensor([[0, *ids]]), use_cache=False)
        return first[0][0], calls

    def _head(self, layer, head, call, streams):
        """One head's `z`, when its query, its key and its value are each made from one of the streams."""
        attention = self.attentions[layer]
        norm = child(self.blocks[layer], "ln_1", "input_layernorm") or (lambda x: x)
        inputs = [norm(stream)[None] for stream in streams]
        found = []

        def fused(module, given, output):
            sides = torch.arange(output.shape[-1])
            if hasattr(attention, "query_key_value"):  # head by head
                sides = sides // attention.head_size % 3
            else:
                width = self._output(layer).weight.shape[hasattr(attention, "qkv_proj")]
                sides = (sides >= width).long() + (sides >= (width + output.shape[-1]) // 2)
            return sum(module.forward(x) * (sides == side) for side, x in enumerate(inputs))

        with ExitStack() as hooks:
            if together := child(attention, "c_attn", "query_key_value", "qkv_proj"):
                hooks.enter_context(together.register_forward_hook(fused))
            for side, x in () if together else zip(SIDES, inputs, strict=True):
                projection = getattr(attention, f"{side}_proj")
                hooks.enter_context(projection.register_forward_pre_hook(partial(lambda x, *_: x, x)))
            hooks.enter_context(
                self._output(layer).register_forward_pre_hook(lambda _, z: found.append(z[0]))
            )
            attention(*call[0], **call[1])
        return found[0][0].unflatten(-1, (tiny.N_HEADS, -1))[:, head]

    def _output(self, layer):
        return child(self.attentions[layer], "c_proj", "dense", "o_proj")

    def _post_norm(self, layer):
        block = self.blocks[layer]
        return block.post_attention_layernorm if hasattr(block, "post_feedforward_layernorm") else None

    def _mlp_norms(self, block):
        if after := child(block, "post_feedforward_layernorm"):
            return child(block, "pre_feedforward_layernorm") or (lambda x: x), after
        return child(block, "ln_2", "post_attention_layernorm"), lambda x: x
