"""Activation patching with plain hooks on Hugging Face's own model. Nothing here imports qktrace."""

import json
import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tiny
import torch
from oracle import stock_model
from write_oracle import child

HEADS = [f"{layer}.{head}" for layer in range(tiny.N_LAYERS) for head in range(tiny.N_HEADS)]


def rows(n=8, seed=0, twins=True):
    """Prompts of two lengths, as token ids. Each twin changes two tokens."""
    generator = random.Random(seed)
    found = []
    for i in range(n):
        prompt = generator.sample(range(20, tiny.VOCABULARY - 40), 8 + i % 2)
        twin = [token + (position in (2, 5)) for position, token in enumerate(prompt)]
        row = {"token_ids": prompt, "target": 5 + i, "against": 19}
        found.append(row | {"counterfactual": twin} if twins else row)
    return found


def write_rows(path, given):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in given))


def halves(task, given):
    """The rows that chose the circuit, and those that judged it."""
    return [[given[row.line - 1] for row in task.prompts if row.held_out == held] for held in (False, True)]


def interrupt(monkeypatch, owner, name, number):
    """Makes that call of a function raise as Ctrl-C does, and returns the list of all calls' arguments."""
    work = getattr(owner, name)
    calls = []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise KeyboardInterrupt
        return work(*arguments)

    monkeypatch.setattr(owner, name, stopping)
    return calls


def logit_difference(row):
    return lambda logits: logits[row["target"]] - logits[row["against"]]


class Patcher:
    def __init__(self, folder):
        self.model = stock_model(folder, "eager")
        self.model.config.final_logit_softcapping = None
        self.blocks = next(m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList))
        attentions = [m for m in self.model.modules() if type(m).__name__.endswith("Attention")]
        outputs = (child(attention, "c_proj", "dense", "o_proj", "out_proj") for attention in attentions)
        self.outputs = [output for output in outputs if output is not None]

    def embeddings(self, ids):
        return self.model.get_input_embeddings()(torch.tensor([[0, *ids]]))

    def run(self, embeddings, z=None, streams=None):
        """The last logits, each layer's heads' outputs and x_1..x_L. `z` and `streams` may change those."""
        seen = {"z": [], "x": []}

        def on_z(layer, module, inputs):
            heads = inputs[0].unflatten(-1, (tiny.N_HEADS, -1))
            seen["z"].append(heads := heads if z is None else z(layer, heads))
            return heads.flatten(-2)

        def on_x(layer, module, inputs, output):
            seen["x"].append(output[0] if isinstance(output, tuple) else output)
            return None if streams is None else streams(layer + 1, output)

        with ExitStack() as hooks:
            for layer, (block, output) in enumerate(zip(self.blocks, self.outputs, strict=True)):
                hooks.enter_context(output.register_forward_pre_hook(partial(on_z, layer)))
                hooks.enter_context(block.register_forward_hook(partial(on_x, layer)))
            logits = self.model(inputs_embeds=embeddings).logits[0, -1]
        return logits, seen["z"], seen["x"]

    def of(self, ids):
        return self.run(self.embeddings(ids))

    def patched(self, ids, heads, baseline):
        """The logits with these heads' outputs taken from `baseline`, which has them by layer."""

        def replace(layer, z):
            chosen = torch.tensor([f"{layer}.{head}" in heads for head in range(tiny.N_HEADS)])
            return torch.where(chosen[:, None], baseline[layer], z)

        return self.run(self.embeddings(ids), replace)[0]

    def gradients(self, ids, twin, metric, steps):
        """Those of the heads' outputs and of x_1..x_L, at the prompt or averaged over midpoints."""
        found = []
        for point in [(i + 0.5) / steps for i in range(steps)] or [0.0]:
            between = self.embeddings(ids).lerp(self.embeddings(twin), point).requires_grad_()
            logits, z, x = self.run(between)
            gradients = torch.autograd.grad(metric(logits), [*z, *x])
            found.append([torch.stack(gradients[: len(z)]), torch.stack(gradients[len(z) :])])
        return [torch.stack(part).mean(0)[:, 0] for part in zip(*found, strict=True)]

    def head_effects(self, ids, twin, metric, steps):
        """Layer x position x head."""
        change = torch.stack(self.of(ids)[1]) - torch.stack(self.of(twin)[1])
        return (self.gradients(ids, twin, metric, steps)[0] * change[:, 0]).sum(-1)
