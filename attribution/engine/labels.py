"""A few words for each component."""

from attribution.engine.activations import Activations
from graphs.names import Kind, NodeName
from graphs.tokens import quote

_MOST_TOKENS = 3
_SMALLEST_RATIO = 0.2  # of the first token's share


def label(run: Activations, node: NodeName) -> str:
    """A feature's label is the tokens that it fired on most, each with its share of all its activation."""
    text_of = run.model.vocabulary.text_of
    match node.kind:
        case Kind.FEATURE:
            top = run.dictionaries.top_tokens(node.layer, node.index)[:_MOST_TOKENS]
            shown = [(token, share) for token, share in top if share >= _SMALLEST_RATIO * top[0][1]]
            words = [f"{quote(text_of(token))} {share:.0%}" for token, share in shown]
            return ", ".join(words) or "never fired in training"
        case Kind.TOKEN:
            return quote(text_of(run.token_ids[node.position]))
        case Kind.LOGIT:
            return quote(text_of(node.index))
    return node.kind.word
