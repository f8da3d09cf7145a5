"""Generating under a plan. Edits stay at their absolute positions, and a clean pass runs alongside."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.models.attention import HeadInputs
from attribution.models.forward import finish, project
from attribution.steering.changes import Stretch, changes_by_layer
from attribution.steering.forward import EditedPass
from attribution.steering.plan import Plan
from graphs.sweeps import Continuation
from graphs.tokens import token_text


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float  # 0 takes the likeliest token
    seed: int
    cache: bool

    def check(self, run: Activations, n_prompt: int) -> None:
        if self.tokens < 0 or not 0 <= self.temperature < math.inf or not 0 <= self.seed < 2**62:
            raise ValueError(
                "the tokens to generate, the temperature and the seed cannot be negative or infinite"
            )
        if self.tokens > (room := run.model.context - n_prompt):
            raise ValueError(
                f"the model's context has room for {room} more tokens: generate no more than that"
            )
        sizes, copies = run.model.transformer.blocks.sizes, 5 * run.model.n_layers * run.model.dtype.itemsize
        n_bytes = bool(self.tokens) * copies * (n_prompt + self.tokens) * sizes.n_heads * sizes.d_head
        run.make_room(n_bytes, f"generating {self.tokens:,} tokens", "generate fewer")


class _Reader:
    """Reads a sequence piece by piece, in the steered model."""

    def __init__(self, run: Activations, plan: Plan, scale: float, length: int) -> None:
        self._run, self._plan, self._length, self._read = run, plan, length, 0
        self._batch = run.positions[:1], run.stream[0].new_tensor([1 - scale])
        self._clean: dict[int, HeadInputs] = {}
        self._edited: dict[int, HeadInputs] = {}

    def logits(self, token_ids: list[int]) -> Float[Tensor, "vocabulary"]:
        """After these tokens, of which it runs those that it has not yet read."""
        model, start = self._run.model, self._read
        tokens, self._read = self._run.tokens.new_tensor(token_ids[start:]), len(token_ids)
        positions = torch.arange(start, self._read, device=model.device)
        stream = [model.transformer.embed(tokens, positions)]
        for layer, block in enumerate(model.transformer.blocks):
            inputs = project(block, stream[-1], positions, self._length)
            self._clean[layer] = inputs.behind(self._clean.get(layer, inputs), start)
            stream.append(finish(block, stream[-1], self._clean[layer]).output)

        changes = changes_by_layer(
            self._run, self._plan, Stretch(range(start, self._read), tokens, stream), []
        )
        edited = EditedPass(model, self._plan, changes, positions, self._length, *self._batch)
        x = stream[self._plan.first_layer][None]
        for layer in range(self._plan.first_layer, model.n_layers):
            x = edited.stream(layer, x)
            self._edited[layer] = edited.inputs(layer, x, self._edited.get(layer))
            x = edited.output(layer, x, self._edited[layer], self._clean[layer])
        return model.logits(edited.stream(model.n_layers, x)[0, -1])


def generate(
    run: Activations, plan: Plan, scale: float, prompt: list[int], sampling: Sampling
) -> Continuation:
    """It stops early at an end-of-text token, which is kept."""
    tokens, length = list(prompt), len(prompt) + sampling.tokens
    reader, generator = _Reader(run, plan, scale, length), torch.Generator().manual_seed(sampling.seed)
    while len(tokens) < length:
        logits = (
            (reader if sampling.cache else _Reader(run, plan, scale, length)).logits(tokens).cpu().double()
        )
        noise = -torch.empty_like(logits).exponential_(generator=generator).log()  # Gumbel
        tokens.append(int((logits + sampling.temperature * noise).argmax()))
        if tokens[-1] in run.model.vocabulary.ends:
            break
    new = tokens[len(prompt) :]
    return Continuation(token_text(b"".join(map(run.model.spelling, new))), new)
