"""Generating under a plan. Edits stay at their absolute positions, and a clean pass runs alongside."""

import math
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
from attribution.tracing.state import basis_for
from dictionaries.attached import Attached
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


class _SteeredSequence:
    """A growing sequence in the steered model, which keeps the keys and values of what it has run."""

    def __init__(
        self,
        model: Model,
        dictionaries: Attached | None,
        budget: Budget,
        plan: SteeringPlan,
        scale: float,
        length: int,
    ) -> None:
        self._model = model
        self._dictionaries = dictionaries
        self._chunk_bytes = budget.chunk
        self._plan = plan
        self._variant = torch.zeros(1, dtype=torch.long, device=model.device)
        self._strength = torch.tensor([1 - scale], dtype=model.dtype, device=model.device)
        self._clean: ForwardPass | None = None
        self._length = length
        self._cache = KVCache(length)

    def logits(self, token_ids: list[int], use_cache: bool) -> Float[Tensor, "vocabulary"]:
        """The logits after these tokens, of which it runs only the new ones if it can."""
        model = self._model
        edited = (dictionary_of(self._dictionaries, edit.node) for edit in self._plan.components)
        # A multi-token feature is found from the whole sequence.
        use_cache &= all(dictionary is None or dictionary.mix is None for dictionary in edited)
        past = self._clean if use_cache and self._rotates_as_before(len(token_ids)) else None
        if past is None:
            self._cache = KVCache(self._length)
        clean = ForwardPass(model.transformer, token_ids[past.span.stop if past else 0 :], past=past)
        self._clean = clean

        basis = basis_for(clean, self._dictionaries, self._chunk_bytes)
        changes = changes_by_layer(basis, model, self._dictionaries, self._plan, clean.span, [])
        edit = SteeringEdit(
            clean, self._plan.free_heads, changes, clean.positions, self._variant, self._strength
        )
        first = self._plan.first_layer
        x = clean.residuals[first][None]
        last, _ = run(model.transformer, x, [edit], prefix=self._cache, first_layer=first, only_last=1)
        return model.logits(last[0, -1])

    def _rotates_as_before(self, length: int) -> bool:
        """False where a scaling such as `longrope` turns all positions otherwise in the longer sequence."""
        before = 0 if self._clean is None else self._clean.span.stop
        rotations = self._model.transformer.blocks.rotations if before else ()
        return all(
            torch.allclose(rotation(before).cos, rotation(length).cos[:before], atol=1e-6)
            for rotation in rotations
        )


def generate(
    model: Model,
    dictionaries: Attached | None,
    budget: Budget,
    plan: SteeringPlan,
    scale: float,
    prompt: list[int],
    sampling: Sampling,
) -> Continuation:
    """Continues the prompt at one scale. It stops early at an end-of-text token, which is kept."""
    tokens = list(prompt)
    sequence = _SteeredSequence(model, dictionaries, budget, plan, scale, len(prompt) + sampling.tokens)
    generator = torch.Generator().manual_seed(sampling.seed)
    while len(tokens) < len(prompt) + sampling.tokens:
        logits = sequence.logits(tokens, sampling.cache).cpu().double()
        noise = -torch.empty_like(logits).exponential_(generator=generator).log()  # Gumbel
        tokens.append(int((logits + sampling.temperature * noise).argmax()))
        if tokens[-1] in model.vocabulary.ends:
            break
    new = tokens[len(prompt) :]
    return Continuation(token_text(b"".join(map(model.spelling, new))), new)
