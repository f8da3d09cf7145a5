"""A few words for each component."""

from collections.abc import Container, Iterable, Sequence
from functools import cache, partial

from attribution.engine.forward import ForwardPass
from attribution.engine.writes import leading_keys
from attribution.features.cards import Features, Labeller
from attribution.features.neurons import Neurons
from attribution.models.model import Model
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.labels import Wording, token_label
from graphs.schema.names import Head, NodeName
from graphs.schema.tables import Unit
from graphs.schema.tokens import quote, texts_in_context

_MOSTLY = 0.5  # a head is labelled by one token alone if that key gives this share of what it reads


class Labels:
    """Labels one prompt's components. `decomposed` are the layers that are split into features."""

    def __init__(
        self,
        model: Model,
        forward: ForwardPass,
        features: Features,
        neurons: Neurons,
        decomposed: Container[int],
    ) -> None:
        self._model = model
        self._forward = forward
        self._tokens = forward.tokens.tolist()
        self._texts = texts_in_context(list(map(model.spelling, self._tokens)))
        self._features = Labeller(features)
        self._neurons = neurons
        self._decomposed = decomposed
        # It must not refer to `self`: a cycle would keep the forward pass alive after its trace.
        self._head = cache(partial(_head_label, model, self._texts))
        self._of_neurons: dict[tuple[int, int], str] = {}
        self._of_heads: dict[tuple[int, int], list[str]] = {}  # by layer and position, for each head

    def of(self, nodes: Sequence[NodeName]) -> list[str]:
        """Labels the nodes together, because each batch of neurons takes a pass over the vocabulary."""
        neurons = {(node.layer, node.index) for node in nodes if node.kind == Kind.NEURON}
        missing = sorted(neurons - self._of_neurons.keys())
        if missing:
            table = self._neurons.table(missing)
            for row, neuron in enumerate(missing):
                self._of_neurons[neuron] = (
                    str(table.label[row]) or Wording(table, row, self._model.spelling).label()
                )
        return list(map(self._label, nodes))

    def prepare_heads(self, layers: Iterable[int], positions: Iterable[int]) -> None:
        """Finds the token that each head of these layers reads most, at all these positions together."""
        positions = sorted(set(positions))
        for layer in layers:
            missing = [position for position in positions if (layer, position) not in self._of_heads]
            if not missing:
                continue
            heads = [Head(layer, number) for number in range(self._model.n_heads)]
            pattern = self._forward.pattern_rows(layer, self._forward.positions[missing])
            keys, shares = leading_keys(self._forward.block_pass(layer).attention, pattern)
            for position, *by_head in zip(missing, keys.T.tolist(), shares.T.tolist(), strict=True):
                self._of_heads[layer, position] = [
                    self._head(head, key, "" if share >= _MOSTLY else " and others")
                    for head, key, share in zip(heads, *by_head, strict=True)
                ]

    def extract(self, units: set[Unit]) -> tuple[FeatureTable, dict[int, bytes]]:
        """The descriptions that a graph carries of these, and the spellings of the tokens in them."""
        table, spellings = self._features.extract(unit for unit in units if unit[0] != Kind.NEURON)
        if neurons := sorted((layer, index) for kind, layer, index in units if kind == Kind.NEURON):
            of_neurons = self._neurons.table(neurons)
            spellings |= {token: self._model.spelling(token) for token in of_neurons.tokens()}
            table = FeatureTable.joined([table, of_neurons]) if len(table.index) else of_neurons
        return table, spellings

    def _label(self, node: NodeName) -> str:
        match node.kind:
            case Kind.FEATURE | Kind.ATTN_FEATURE | Kind.MLP_FEATURE:
                return self._features.label(node.layer, node.index, node.kind)
            case Kind.HEAD:
                if (node.layer, node.position) not in self._of_heads:
                    self.prepare_heads([node.layer], [node.position])
                return self._of_heads[node.layer, node.position][node.index]
            case Kind.HEAD_KEY:
                return self._head(Head(node.layer, node.index), node.key)
            case Kind.ATTN_REST:
                return f"weaker features of attention {node.layer}"
            case Kind.SKIP:
                return f"skip term of MLP {node.layer}"
            case Kind.REST:
                return "all other features"
            case Kind.ON_CLASS | Kind.AFTER_CLASS:
                return self._features.class_label(node.kind, node.index)
            case Kind.ON | Kind.ON_TOKEN:
                return token_label(node.kind, self._text(node, node.position))
            case Kind.AFTER | Kind.AFTER_TOKEN:
                return token_label(node.kind, self._text(node, node.position - 1))
            case Kind.SAYS:
                return token_label(node.kind, self._model.vocabulary.text_of(node.index))
            case Kind.POSITION_FEATURE:
                return f"at position {node.position}"
            case Kind.NEURON:
                return self._of_neurons[node.layer, node.index]
            case Kind.MLP:
                return f"MLP {node.layer} on {self._token_at(node.position)}"
            case Kind.MLP_REST:
                return f"rest of MLP {node.layer} on {self._token_at(node.position)}"
            case Kind.TOKEN:
                return self._token_at(node.position)
            case Kind.LOGIT:
                return quote(self._model.vocabulary.text_of(node.index))
            case Kind.QUERY | Kind.KEY:
                return f"{node.kind.word} side of the score"
            case Kind.ERROR if node.layer not in self._decomposed:
                return "the whole residual: no dictionary"
        return node.kind.word

    def _token_at(self, position: int) -> str:
        return quote(self._texts[position])

    def _text(self, node: NodeName, position: int) -> str:
        """Of the token that a direction is for. In steering that need not be the one at its position."""
        is_there = node.index in (-1, self._tokens[position])
        return self._texts[position] if is_there else self._model.vocabulary.text_of(node.index)


def _head_label(model: Model, texts: Sequence[str], head: Head, key: int, others: str = "") -> str:
    roles = model.head_roles.get(str(head))
    label = f"head {head} from {quote(texts[key])}{others}"
    return f"{label} ({', '.join(roles)})" if roles else label
