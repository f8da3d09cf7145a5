"""One more test of an answer, which a person chooses: the prompt with some other tokens."""

from collections.abc import Mapping
from typing import Any

from attribution.engine.forward import ForwardPass
from attribution.tracing.state import PromptState
from graphs.schema.tokens import printable, unquote
from graphs.schema.why import Findings

_OFFERED = 4  # like tokens, and as many unlike ones


def tried_variant(
    state: PromptState, why: Findings, changes: Mapping[int, int | str], position: int
) -> dict[str, Any]:
    """The heads' attention and the prediction, and the tokens that `why` itself tried at `position`."""
    vocabulary = state.model.vocabulary

    def token_at(at: int, token: int | str) -> int:
        """Unless it is in quotes, a text gets the space of the prompt's token, if it is then one token."""
        if not isinstance(token, str):
            return vocabulary.checked(token)
        if why.tokens[at].startswith(" "):
            token = state.model.spaced(token) or token
        return vocabulary.single(unquote(token))

    places = {state.extent.position(at): token for at, token in changes.items()}
    changed = {at: token_at(at, token) for at, token in places.items()}
    forward = state.forward
    if changed:
        token_ids = [changed.get(at, token) for at, token in enumerate(state.token_ids)]
        forward = ForwardPass(forward.transformer, token_ids, keep_blocks=forward.keeps_blocks)
    probabilities = forward.probabilities(why.position)
    likeliest = int(probabilities.argmax())
    tried = (
        own.like[:_OFFERED] + own.unlike[:_OFFERED] for own in why.substitutions if own.position == position
    )

    def spelled(token: int) -> dict[str, Any]:
        return {"token": vocabulary.text_of(token), "token_id": token}

    return {
        "changed": {at: printable(vocabulary.text_of(token)) for at, token in changed.items()},
        "substitutes": list(map(spelled, next(tried, []))),
        "attention": [
            float(forward.pattern_rows(head.layer, forward.positions[query, None])[head.number, 0, key])
            for head, query, key in why.triples
        ],
        "probability": float(probabilities[why.prediction.token_id]),
        "likeliest": spelled(likeliest) | {"probability": float(probabilities[likeliest])},
    }
