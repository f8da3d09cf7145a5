"""A few words for each component."""

from attribution.engine.activations import Activations
from graphs.names import Kind, NodeName
from graphs.tokens import quote


def label(run: Activations, node: NodeName) -> str:
    text_of = run.model.vocabulary.text_of
    match node.kind:
        case Kind.FEATURE:
            return run.labeller.label(node.layer, node.index)
        case Kind.TOKEN:
            return quote(text_of(run.token_ids[node.position]))
        case Kind.LOGIT:
            return quote(text_of(node.index))
        case Kind.QUERY | Kind.KEY:
            return f"{node.kind.word} side of the score"
        case Kind.ERROR if node.layer not in run.dictionaries.layers:
            return "the whole residual: no dictionary"
    return node.kind.word
