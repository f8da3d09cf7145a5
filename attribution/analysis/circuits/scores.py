"""Each head's behaviour on repeated tokens, beside what its circuits' eigenvalues say."""

from functools import cached_property, reduce
from operator import add

from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.factored import FactoredMatrix
from attribution.analysis.circuits.results import HeadScores
from attribution.analysis.circuits.weights import Weights, reading, writing
from attribution.models.head_roles import ROLES, behaviour_scores, roles
from graphs.schema.names import Head

_PREVIOUS = ROLES.index("previous token")


class Scorer:
    """`E M U` has the eigenvalues of `M U E`, so the vocabulary is summed over once for all heads."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def copying(self, ov: FactoredMatrix) -> float:
        return FactoredMatrix(ov.left, ov.right @ self._logit_to_token).positivity()

    def matching(self, qk: FactoredMatrix, through: FactoredMatrix | None = None) -> float:
        """Of the query's token with the key's, or with the token that an OV circuit brought to the key."""
        qk = qk if through is None else qk @ through.T
        return FactoredMatrix(qk.left, qk.right @ self._token_to_token).positivity()

    def heads(self, distance: int, seed: int) -> list[HeadScores]:
        weights = self._weights
        model = self._weights.model
        found = []
        weights.check_distance(distance)
        behaviour = behaviour_scores(model.transformer, model.vocabulary, model.context, seed)
        clear = roles(behaviour)
        for layer in range(model.n_layers):
            before = (
                Head(*divmod(int(behaviour[:layer, :, _PREVIOUS].argmax()), model.n_heads)) if layer else None
            )
            through = None if before is None else weights.ov(before)
            block = weights.blocks[layer]
            factors = (
                reading(block, "query", distance),
                reading(block, "key", distance).mT,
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
                        copying=self.copying(FactoredMatrix(value, output)),
                        matching=self.matching(qk),
                        composed_matching=None if through is None else self.matching(qk, through),
                        composed_with=None if before is None else str(before),
                        roles=clear.get(name, []),
                    )
                )
        return found

    @cached_property
    def _logit_to_token(self) -> Float[Tensor, "d_model d_model"]:
        pieces = zip(self._weights.unembeddings(), self._weights.embeddings(), strict=True)
        return reduce(add, (logits.T @ tokens for logits, tokens in pieces))

    @cached_property
    def _token_to_token(self) -> Float[Tensor, "d_model d_model"]:
        return reduce(add, (tokens.T @ tokens for tokens in self._weights.embeddings()))
