"""Generating under a plan. Edits stay at their absolute positions, and a clean pass runs alongside."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.interventions.steering.activation_edit import SteeringEdit
from attribution.interventions.steering.changes import changes_by_layer
from attribution.interventions.steering.plan import SteeringPlan
from attribution.models.model import Model
from attribution.models.runner import KVCache, run
from attribution.tracing.memory import Budget
from attribution.tracing.request import dictionary_of
from attribution.tracing.state import PromptState, basis_for
from graphs.schema.sweeps import Continuation
from graphs.schema.tokens import token_text


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float  # 0 takes the likeliest token
    seed: int
    cache: bool

    def check(self, model: Model, n_prompt: int) -> None:
        if self.tokens < 0 or not 0 <= self.temperature < math.inf or not 0 <= self.seed < 2**62:
            raise ValueError(
                "the tokens to generate, the temperature and the seed cannot be negative or infinite"
            )
        if self.tokens > (room := model.context - n_prompt):
            raise ValueError(
                f"the model's context has room for {room} more tokens: generate no more than that"
            )

    def make_room(self, model: Model, budget: Budget, n_prompt: int) -> None:
        shape = model.transformer.blocks.shape
        per_position = 5 * model.n_layers * shape.n_heads * shape.d_head * model.dtype.itemsize
        n_bytes = bool(self.tokens) * (n_prompt + self.tokens) * per_position
        budget.make_room(n_bytes, f"generating {self.tokens:,} tokens", "generate fewer")


def generate(
    state: PromptState, plan: SteeringPlan, prompt: list[int], sampling: Sampling, scale: float
) -> Continuation:
    """Continues the prompt at one scale. It stops early at an end-of-text token, which is kept."""
    model = state.model
    tokens = list(prompt)
    generator = torch.Generator().manual_seed(sampling.seed)
    for logits in _steered_logits(state, plan, scale, tokens, sampling):
        noise = -torch.empty_like(logits).exponential_(generator=generator).log()  # Gumbel
        tokens.append(int((logits + sampling.temperature * noise).argmax()))
        if tokens[-1] in model.vocabulary.ends:
            break
    new = tokens[len(prompt) :]
    return Continuation(token_text(b"".join(map(model.spelling, new))), new)


def _steered_logits(
    state: PromptState, plan: SteeringPlan, scale: float, tokens: list[int], sampling: Sampling
) -> Iterator[Float[Tensor, "vocabulary"]]:
    """Those after `tokens`, to which the caller adds one at each step. It runs only that one, if it can."""
    model = state.model
    edited = (dictionary_of(state.dictionaries, edit.node) for edit in plan.components)
    # A multi-token feature is found from the whole sequence.
    uses_cache = sampling.cache and all(dictionary is None or dictionary.mix is None for dictionary in edited)
    variant = torch.zeros(1, dtype=torch.long, device=model.device)
    strength = torch.tensor([1 - scale], dtype=model.dtype, device=model.device)
    length = len(tokens) + sampling.tokens
    clean = None
    while len(tokens) < length:
        past = clean if clean and uses_cache and _rotates_as_before(model, len(tokens)) else None
        if past is None:
            cache = KVCache(length)
        clean = ForwardPass(model.transformer, tokens[-1:] if past else tokens, past=past)
        basis = basis_for(clean, state.dictionaries, state.budget.chunk)
        changes = changes_by_layer(basis, model, state.dictionaries, plan, clean.span, [])
        edit = SteeringEdit(clean, plan.free_heads, changes, clean.positions, variant, strength)
        x = clean.residuals[plan.first_layer][None]
        last, _ = run(model.transformer, x, [edit], prefix=cache, first_layer=plan.first_layer, only_last=1)
        yield model.logits(last[0, -1]).cpu().double()


def _rotates_as_before(model: Model, length: int) -> bool:
    """False where a scaling such as `longrope` turns all positions otherwise than with one token less."""
    return all(
        torch.allclose(rotation(length - 1).cos, rotation(length).cos[: length - 1], atol=1e-6)
        for rotation in model.transformer.blocks.rotations
    )
