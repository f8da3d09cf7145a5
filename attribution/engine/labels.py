"""A few words for each component."""

from attribution.engine.activations import Activations
from graphs.names import Kind, NodeName
from graphs.tokens import quote

_MOST_TOKENS = 3
_SMALLEST_SHARE = 0.05  # for any token but the first


def label(run: Activations, node: NodeName) -> str:
    """A feature's label is the tokens that it fired on most, each with its share of all its activation."""
    text_of = run.model.vocabulary.text_of
    match node.kind:
        case Kind.FEATURE:
            top = run.dictionaries.top_tokens(node.layer, node.index)[:_MOST_TOKENS]
            shown = top[:1] + [(token, share) for token, share in top[1:] if share >= _SMALLEST_SHARE]
            words = [f"{quote(text_of(token))} {share:.0%}" for token, share in shown]
            return ", ".join(words) or "never fired in training"
        case Kind.TOKEN:
            return quote(text_of(run.token_ids[node.position]))
        case Kind.LOGIT:
            return quote(text_of(node.index))
    return node.kind.word
