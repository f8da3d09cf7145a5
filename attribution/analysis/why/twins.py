"""Writing twins: the changes of one token that lower the question most, and disturb least else."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.why.budget import affordable
from attribution.interventions.substitutes import Choices, Substitutes
from attribution.interventions.variants import Changes, Variants
from attribution.models.model import Model

_TWINS = 3
_EACH = 3  # candidates for a position, by each of three measures
_FIRST_ROUND = 0.6  # of the allowance
_LIKELY = 300  # next tokens, over which a change's disturbance is measured
_ON_THE_READ_TOKEN = 0.2  # changing it changes the question itself, and mostly goes round the heads
_PER_LOGIT = 0.1  # by which a substitute that fits its place worse counts less
_LEAST = 0.6  # of the best twin's merit
_AGAIN = 0.75  # of its merit is left to a change at a position that already has a twin


def write_twins(
    model: Model,
    variants: Variants,
    substitutes: Substitutes,
    positions: Sequence[int],
    gradient: Float[Tensor, "position d_model"],
    allowance: float,
    enough: float,
) -> list[Changes]:
    """Tries a few substitutes at the first of `positions`, and more at those where they did best.

    `gradient` is the question's, at the embeddings. A fall of more than `enough` makes a twin no better.
    """

    def candidates(position: int, ranks: slice) -> list[Changes]:
        choices = substitutes[position]
        rankings = _rankings(model, choices, gradient[position])
        earlier = {token for ranking in rankings for token in ranking[: ranks.start]}
        tokens = dict.fromkeys(token for ranking in rankings for token in ranking[ranks])
        return [{position: token} for token in tokens if token not in earlier]

    def merits(chosen: Sequence[int], ranks: slice) -> dict[tuple[int, int], float]:
        tried = [changes for position in chosen for changes in candidates(position, ranks)]
        found = _merits(model, variants, tried, enough) if tried else []
        return {
            change: merit for changes, merit in zip(tried, found, strict=True) for change in changes.items()
        }

    first = affordable(positions, lambda p: 4 * variants.cost(p), _FIRST_ROUND * allowance)
    substitutes.prepare(first)
    found = merits(first, slice(0, 1))
    left = allowance - sum(variants.cost(position) for position, _ in found)
    by_merit = dict.fromkeys(position for position, _ in sorted(found, key=found.__getitem__, reverse=True))
    found |= merits(affordable(by_merit, lambda p: 2 * _EACH * variants.cost(p), left), slice(1, _EACH))
    return _best(found)


def _best(merits: Mapping[tuple[int, int], float]) -> list[Changes]:
    """Of the changes that are nearly as good as the best, a few that are spread over their positions."""
    most = max(merits.values(), default=0.0)
    left = {change: merit for change, merit in merits.items() if merit >= min(most, _LEAST * most)}
    found: list[Changes] = []
    while left and len(found) < _TWINS:
        position, token = best = max(left, key=left.__getitem__)
        found.append({position: token})
        left = {c: merit * (_AGAIN if c[0] == position else 1) for c, merit in left.items() if c != best}
    return found


def _rankings(model: Model, choices: Choices, gradient: Float[Tensor, "d_model"]) -> list[list[int]]:
    """By nearness, by fit, by how far the gradient expects each to lower the question, and the swap."""
    nearest = gradient.new_tensor(choices.nearest, dtype=torch.long)
    steepest = nearest[(model.embeddings(nearest) @ gradient).argsort()].tolist()
    return [
        choices.nearest,
        sorted(choices.fit, key=choices.fit.__getitem__, reverse=True),
        steepest,
        choices.swap,
    ]


def _merits(model: Model, variants: Variants, tried: Sequence[Changes], enough: float) -> list[float]:
    """The question's fall, over the root of how far the other likely tokens move.

    The fall alone would choose changes that wreck the sentence, after which every head differs.
    """
    forward = variants.forward
    objective = variants.objective
    position = objective.outputs[0].position
    outcomes = variants.outcomes(tried)
    merit = (objective.total(forward.stream(objective.depth)) - outcomes.values).clamp(max=enough)
    if variants.n_blocks == forward.n_layers:
        probabilities = forward.probabilities(position)
        likely = probabilities.topk(min(_LIKELY, len(probabilities))).indices
        logits = model.logits_among(
            torch.cat([forward.residuals[-1][position, None], outcomes.final]), likely
        )
        merit = merit / (logits[1:] - logits[0]).std(1).clamp(min=1e-6).sqrt()
    at, tokens = forward.tokens.new_tensor([change for changes in tried for change in changes.items()]).T
    before = model.transformer.final_norm(forward.residuals[-1][at - 1])
    unembedding = model.transformer.unembedding
    worse = (before * (unembedding.rows(tokens) - unembedding.rows(forward.tokens[at]))).sum(1) * (at > 0)
    merit = merit * (_PER_LOGIT * worse.clamp(max=0)).exp()
    return merit.where(at != position, _ON_THE_READ_TOKEN * merit).tolist()
