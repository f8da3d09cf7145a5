"""What the engine should find, worked out with Hugging Face's own modules, stock sae_lens and autograd.

Nothing here imports qktrace.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from sae_lens import SAE
from transformers import AttentionInterface, AutoModelForCausalLM


@dataclass
class Pass:
    """What one forward pass saw, by layer."""

    stream: dict = field(default_factory=dict)
    heads: dict = field(default_factory=dict)  # {"query": [head, position, d_head], "key": ..., "value": ...}
    scores: dict = field(default_factory=dict)
    patterns: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)  # by module: the input of each norm and MLP
    logits: torch.Tensor = None


def _attention(module, query, key, value, mask, scaling, **_):
    groups = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    return module.oracle({"query": query[0], "key": key[0], "value": value[0]}, scaling), None


AttentionInterface.register("oracle", _attention)


class Oracle:
    def __init__(self, model_folder, dictionary_folder, token_ids):
        self.model = AutoModelForCausalLM.from_pretrained(
            model_folder, dtype=torch.float64, attn_implementation="oracle"
        ).requires_grad_(False)
        self.ids = torch.tensor([token_ids])
        modules = list(self.model.modules())
        self.norms = [m for m in modules if "Norm" in type(m).__name__]
        self.attentions = [m for m in modules if type(m).__name__.endswith("Attention")]
        self.blocks = [m for m in modules if hasattr(m, "mlp")]
        self.centred = isinstance(self.norms[0], torch.nn.LayerNorm)
        self.saes = {
            layer: SAE.load_from_disk(dictionary_folder / f"layer_{layer}", dtype="float64").requires_grad_(
                False
            )
            for layer in range(1, len(self.blocks) + 1)
        }
        for sae in self.saes.values():
            for weight in (sae.W_enc.T, sae.W_dec, sae.b_dec):
                weight.copy_(self.centre(weight))
        self.clean = self.run()
        self.components = {
            name: v for layer in self.clean.stream for name, v in self._components(layer).items()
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
                found[f"L0:token@{p}"] = self.centre(self.model.get_input_embeddings().weight[self.ids[0, p]])
                found[f"L0:bias@{p}"] = 0 * x[0]
                if hasattr(self.model.base_model, "wpe"):
                    found[f"L0:position@{p}"] = self.centre(self.model.base_model.wpe.weight[p])
                continue
            sae = self.saes[layer]
            active = sae.encode(x[p])
            bias = sae.decode(torch.zeros_like(active))
            for i in active.nonzero()[:, 0].tolist():
                alone = active * (torch.arange(len(active)) == i)
                found[f"L{layer}:f{i}@{p}"] = sae.decode(alone) - bias
            found[f"L{layer}:bias@{p}"], found[f"L{layer}:error@{p}"] = bias, x[p] - sae.decode(active)
        return found

    def placed(self, name):
        """A component as a change to its layer's whole stream."""
        change = torch.zeros_like(self.clean.stream[0])
        change[position_of(name)] = self.components[name]
        return change

    def run(
        self,
        stream=None,
        heads=None,
        norms_of=None,
        frozen_patterns=lambda layer, head: False,
        removed=(),
        mlp="real",
    ):
        """A forward pass.

        `stream[layer]` and `heads[layer]` are functions that rewrite x_layer and the heads' inputs.
        `norms_of` is a pass whose norm denominators are used. `removed` lists (layer, head) whose output
        is zero. The MLP is "real", "linear" (its tangent at the clean pass) or "removed".
        """
        seen = Pass()

        def at_stream(layer):
            def hook(_, arguments):
                seen.stream[layer] = (stream or {}).get(layer, lambda x: x)(arguments[0][0])
                return (seen.stream[layer][None], *arguments[1:])

            return hook

        def at_attention(layer):
            def attend(inputs, scaling):
                seen.heads[layer] = inputs = (heads or {}).get(layer, lambda x: x)(inputs)
                scores = seen.scores[layer] = scaling * inputs["query"] @ inputs["key"].mT
                causal = torch.ones_like(scores[0], dtype=torch.bool).tril()
                live = scores.where(causal, -torch.inf).softmax(-1)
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
            eps = norm.eps if self.centred else norm.variance_epsilon
            denominator = (self.centre(held).square().mean(-1, keepdim=True) + eps).sqrt()
            return self.centre(arguments[0]) / denominator * norm.weight + getattr(norm, "bias", 0)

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
