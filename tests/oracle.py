"""What the engine should find, worked out with Hugging Face's own modules, stock sae_lens and autograd.

Nothing here imports qktrace.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from sae_lens import SAE
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, GPTNeoXConfig
from transformers.masking_utils import eager_mask


@dataclass
class Pass:
    """What one forward pass saw, by layer."""

    stream: dict = field(default_factory=dict)
    heads: dict = field(default_factory=dict)  # {"query": [head, position, d_head], "key": ..., "value": ...}
    scores: dict = field(default_factory=dict)
    patterns: dict = field(default_factory=dict)
    visible: dict = field(default_factory=dict)  # [query, key]
    inputs: dict = field(default_factory=dict)  # by module: the input of each norm and MLP
    logits: torch.Tensor = None  # at the last position, as the model gives them
    uncapped: torch.Tensor = None  # at every position, before any soft cap


def _attention(module, query, key, value, mask, scaling, softcap=None, **_):
    """The mask and the soft cap are those that the model's own forward pass hands to its kernel."""
    groups = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    return module.oracle(
        {"query": query[0], "key": key[0], "value": value[0]}, scaling, mask[0, 0] == 0, softcap
    ), None


AttentionInterface.register("oracle", _attention)
AttentionMaskInterface.register("oracle", eager_mask)


def stock_model(folder, attention):
    """In float64. An attention-only model's weights are put into a GPT-NeoX whose MLPs write nothing."""
    options, own = (
        {"dtype": torch.float64, "attn_implementation": attention, "experts_implementation": "eager"},
        json.loads((folder / "config.json").read_text()),
    )
    if own["model_type"] != "qktrace_attention_only":
        return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)
    sizes = {
        name: own[name] for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    }
    rotary = {
        "rope_type": "default",
        "rope_theta": own["rotary_base"],
        "partial_rotary_factor": own["rotary_dim"] / own["head_dim"],
    }
    config = GPTNeoXConfig(**sizes, intermediate_size=1, attention_bias=False, rope_parameters=rotary)
    model, weights = (
        AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False),
        load_file(folder / "model.safetensors"),
    )
    modules = {
        "embed_tokens": model.get_input_embeddings(),
        "final_norm": model.gpt_neox.final_layer_norm,
        "lm_head": model.get_output_embeddings(),
    }
    for i, block in enumerate(model.gpt_neox.layers):
        modules |= {
            f"blocks.{i}.norm": block.input_layernorm,
            f"blocks.{i}.attention.output": block.attention.dense,
        }
        sides = [
            weights[f"blocks.{i}.attention.{side}.weight"].unflatten(0, (-1, own["head_dim"]))
            for side in ("query", "key", "value")
        ]
        block.attention.query_key_value.weight.copy_(torch.stack(sides, 1).flatten(0, 2))
        block.mlp.dense_4h_to_h.weight.zero_()
    for name, module in modules.items():
        module.load_state_dict({part: weights[f"{name}.{part}"] for part in module.state_dict()})
    return model


class StockSaes:
    """Whatever sae_lens's own `encode` and `decode` make of a residual."""

    def __init__(self, saes, centred_input):
        self.saes, self.centred_input = saes, centred_input

    def activations(self, born, x):
        return self.saes[born].encode(x[None] - self.centred_input * x.mean())[0]

    def parts(self, layer, stream):
        """The features and the bias in one position's x_layer, given all of its residuals."""
        if layer not in self.saes:
            return {"bias": 0 * stream[layer]}

        def decoded(keep):
            # Encoded anew each time: an SAE that normalises its input uses up what it noted there.
            return self.saes[layer].decode(self.activations(layer, stream[layer])[None] * keep)[0]

        numbers, active = torch.arange(self.saes[layer].cfg.d_sae), self.activations(layer, stream[layer])
        found = {(layer, i): decoded(numbers == i) - decoded(0) for i in active.nonzero()[:, 0].tolist()}
        return {**found, "bias": decoded(0)}

    def encoder_row(self, born, feature):
        return self.saes[born].W_enc[:, feature]


class PlainCrosscoder:
    """A crosscoder's weights, read as docs/file-formats.md describes them."""

    def __init__(self, folder, centred_input):
        self.weights = {name: w.double() for name, w in load_file(folder / "sae_weights.safetensors").items()}
        self.k, self.centred_input = json.loads((folder / "cfg.json").read_text())["k"], centred_input
        layers = range(1, len(self.weights["b_dec"]) + 1)
        pairs = [(born, layer) for layer in layers for born in layers if born <= layer]
        self.decoders = dict(zip(pairs, self.weights["W_dec"], strict=True))

    def activations(self, born, x):
        W_enc, b_enc, b_dec = (self.weights[name][born - 1] for name in ("W_enc", "b_enc", "b_dec"))
        pre = (x - self.centred_input * x.mean() - b_dec) @ W_enc + b_enc
        return pre.relu() * (pre >= pre.sort().values[-self.k])

    def parts(self, layer, stream):
        found = {"bias": self.weights["b_dec"][layer - 1]}
        for born in range(1, layer + 1):
            for i, a in enumerate(self.activations(born, stream[born])):
                found |= {(born, i): a * self.decoders[born, layer][i]} if a else {}
        return found

    def encoder_row(self, born, feature):
        return self.weights["W_enc"][born - 1, :, feature]


class Oracle:
    def __init__(self, model_folder, dictionaries, token_ids):
        """`dictionaries` is a folder that qktrace trained, or `StockSaes`."""
        self.model = stock_model(model_folder, "oracle")
        self.ids = torch.tensor([token_ids])
        modules = list(self.model.modules())
        self.norms = [m for m in modules if "Norm" in type(m).__name__]
        self.attentions = [m for m in modules if type(m).__name__.endswith("Attention")]
        self.blocks = [m for m in modules if hasattr(m, "mlp")]
        self.centred = isinstance(self.norms[0], torch.nn.LayerNorm)
        if isinstance(dictionaries, StockSaes):
            self.dictionaries = dictionaries
        elif (dictionaries / "crosscoder").exists():
            self.dictionaries = PlainCrosscoder(dictionaries / "crosscoder", self.centred)
        else:
            folders = {layer: dictionaries / f"layer_{layer}" for layer in range(1, len(self.blocks) + 1)}
            saes = {
                i: SAE.load_from_disk(path, dtype="float64").requires_grad_(False)
                for i, path in folders.items()
            }
            self.dictionaries = StockSaes(saes, self.centred)
        self.clean = self.run()
        self.by_layer = {layer: self._components(layer) for layer in self.clean.stream}
        # Each as it is in the layer of its name.
        self.components = {
            n: v for layer, own in self.by_layer.items() for n, v in own.items() if layer_of(n) == layer
        }
        self._jacobians = {
            block.mlp: torch.vmap(torch.func.jacrev(block.mlp))(self.clean.inputs[block.mlp][0])
            for block in self.blocks
        }

    def centre(self, x):
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def _components(self, layer):
        x = self.centre(self.clean.stream[layer])
        found = {f"L{layer}:sink@0": x[0], f"L{layer}:bias@0": 0 * x[0]}
        for p in range(1, len(x)):
            if layer == 0:
                found[f"L0:token@{p}"] = self.centre(self.model.get_input_embeddings()(self.ids[0, p]))
                found[f"L0:bias@{p}"] = 0 * x[0]
                if hasattr(self.model.base_model, "wpe"):
                    found[f"L0:position@{p}"] = self.centre(self.model.base_model.wpe.weight[p])
                continue
            parts = self.dictionaries.parts(layer, {i: own[p] for i, own in self.clean.stream.items()})
            for key, vector in parts.items():
                name = f"L{layer}:bias@{p}" if key == "bias" else f"L{key[0]}:f{key[1]}@{p}"
                found[name] = self.centre(vector)
            found[f"L{layer}:error@{p}"] = x[p] - self.centre(sum(parts.values()))
        return found

    def encoder(self, name):
        """What a feature's activation reads in its own layer."""
        return self.centre(
            self.dictionaries.encoder_row(layer_of(name), int(name.split("@")[0].split(":f")[1]))
        )

    def placed(self, name, layer=None):
        """A component as a change to the whole stream of `layer`, by default its own."""
        change = torch.zeros_like(self.clean.stream[0])
        change[position_of(name)] = (self.components if layer is None else self.by_layer[layer])[name]
        return change

    def run(
        self,
        stream=None,
        heads=None,
        norms_of=None,
        frozen_patterns=lambda layer, head: False,
        removed=(),
        mlp="real",
        written=None,
    ):
        """A forward pass.

        `stream[layer]` and `heads[layer]` are functions that rewrite x_layer and the heads' inputs.
        `norms_of` is a pass whose norm denominators are used. `removed` lists (layer, head) whose output
        is zero. The MLP is "real", "linear" (its tangent at the clean pass) or "removed".
        `written[layer]` is added to what that block's attention writes.
        """
        seen = Pass()

        def at_stream(layer):
            def hook(_, arguments):
                seen.stream[layer] = (stream or {}).get(layer, lambda x: x)(arguments[0][0])
                return (seen.stream[layer][None], *arguments[1:])

            return hook

        def at_attention(layer):
            def attend(inputs, scaling, visible, cap):
                seen.heads[layer] = inputs = (heads or {}).get(layer, lambda x: x)(inputs)
                scores = seen.scores[layer] = scaling * inputs["query"] @ inputs["key"].mT
                seen.visible[layer] = visible
                live = (cap * (scores / cap).tanh() if cap else scores).where(visible, -torch.inf).softmax(-1)
                rows = [
                    self.clean.patterns[layer][h] if frozen_patterns(layer, h) else live[h]
                    for h in range(len(live))
                ]
                seen.patterns[layer] = torch.stack(rows)
                kept = torch.tensor([(layer, h) not in removed for h in range(len(live))])
                return (kept[:, None, None] * seen.patterns[layer] @ inputs["value"]).transpose(0, 1)[None]

            return attend

        def at_norm(norm, arguments, _):
            # Written out in float64 either way, because Llama's own norm drops to float32.
            seen.inputs[norm] = arguments[0]
            held = (norms_of or seen).inputs[norm]
            eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
            gain = norm.weight + ("Gemma" in type(norm).__name__)
            denominator = (self.centre(held).square().mean(-1, keepdim=True) + eps).sqrt()
            return self.centre(arguments[0]) / denominator * gain + getattr(norm, "bias", 0)

        def at_mlp(module, arguments, output):
            seen.inputs[module] = arguments[0]
            if mlp != "linear":
                return output * (mlp == "real")
            clean = self.clean.inputs[module]
            change = torch.einsum("poi,bpi->bpo", self._jacobians[module], arguments[0] - clean)
            return module.forward(clean) + change

        with ExitStack() as hooks:
            for layer, module in enumerate([*self.blocks, self.norms[-1]]):
                hooks.enter_context(module.register_forward_pre_hook(at_stream(layer)))
            for layer, (block, attention) in enumerate(zip(self.blocks, self.attentions, strict=True)):
                attention.oracle = at_attention(layer)
                hooks.enter_context(block.mlp.register_forward_hook(at_mlp))
            for norm in self.norms:
                hooks.enter_context(norm.register_forward_hook(at_norm))
            for layer, change in (written or {}).items():
                block = self.blocks[layer]
                if hasattr(block, "post_feedforward_layernorm"):
                    hook = block.post_attention_layernorm.register_forward_hook(
                        lambda _, x, y, c=change: y + c
                    )
                else:
                    hook = self.attentions[layer].register_forward_hook(
                        lambda _, x, y, c=change: (y[0] + c, *y[1:])
                    )
                hooks.enter_context(hook)
            unembedding = self.model.get_output_embeddings()
            hooks.enter_context(
                unembedding.register_forward_hook(lambda _, x, y: setattr(seen, "uncapped", y[0]))
            )
            seen.logits = self.model(self.ids, use_cache=False).logits[0, -1]
        return seen

    def frozen(self, layer, x, **options):
        """The pass from `x` in place of x_layer, with every pattern and norm denominator held."""
        return self.run(
            {layer: lambda _: x}, norms_of=self.clean, frozen_patterns=lambda layer, head: True, **options
        )

    def jacobian(self, layer, **options):
        """Of the frozen block: [target position, d_model, source position, d_model]."""
        return torch.autograd.functional.jacobian(
            lambda x: self.frozen(layer, x, **options).stream[layer + 1],
            self.clean.stream[layer],
            vectorize=True,
        )


def layer_of(name):
    return int(name[1 : name.index(":")])


def position_of(name):
    return int(name.split("@")[1])
