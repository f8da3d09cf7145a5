"""Each head's behaviour on repeated tokens, beside what its circuits' eigenvalues say."""

from functools import reduce
from operator import add

from attribution.analysis.circuits.factored import FactoredMatrix
from attribution.analysis.circuits.results import HeadScores
from attribution.analysis.circuits.weights import Weights, reading, writing
from attribution.models.head_roles import ROLES, behaviour_scores, roles
from graphs.schema.names import Head

_PREVIOUS = ROLES.index("previous token")


def head_scores(weights: Weights, distance: int, seed: int) -> list[HeadScores]:
    weights.check_distance(distance)
    model = weights.model
    behaviour = behaviour_scores(model.transformer, model.vocabulary, model.context, seed)
    clear = roles(behaviour)
    # `E M U` has the eigenvalues of `M U E`, so the vocabulary is summed over once for all heads.
    pieces = zip(weights.unembeddings(), weights.embeddings(), strict=True)
    logit_to_token = reduce(add, (logits.T @ tokens for logits, tokens in pieces))
    token_to_token = reduce(add, (tokens.T @ tokens for tokens in weights.embeddings()))

    def matching(qk: FactoredMatrix) -> float:
        return FactoredMatrix(qk.left, qk.right @ token_to_token).positivity()

    found = []
    for layer, block in enumerate(weights.blocks):
        before = (
            Head(*divmod(int(behaviour[:layer, :, _PREVIOUS].argmax()), model.n_heads)) if layer else None
        )
        through = None if before is None else weights.ov(before)
        factors = (
            reading(block, "query", distance),
            reading(block, "key").mT,
            reading(block, "value"),
            writing(block),
        )
        for number, (query, key, value, output) in enumerate(zip(*factors, strict=True)):
            name = str(Head(layer, number))
            qk = FactoredMatrix(query, key)
            induction, previous, duplicate, _ = behaviour[layer, number].tolist()
            found.append(
                HeadScores(
                    head=name,
                    induction=induction,
                    previous_token=previous,
                    duplicate_token=duplicate,
                    copying=FactoredMatrix(value, output @ logit_to_token).positivity(),
                    matching=matching(qk),
                    composed_matching=None if through is None else matching(qk @ through.T),
                    composed_with=None if before is None else str(before),
                    roles=clear.get(name, []),
                )
            )
    return found
