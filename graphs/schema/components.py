"""A component: one of the vectors that add up to the residual stream, as a record of what it is."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from graphs.schema.kinds import (
    BY_EXAMPLES,
    ERRORS,
    KINDS,
    OF_ONE_TOKEN,
    OWN_TOKENS,
    TELLING,
    TOKEN_DIRECTIONS,
    TOKEN_FEATURES,
    Kind,
)
from graphs.schema.names import NodeName, Unit
from graphs.schema.tokens import Spelling, Token, texts_in_context, token_text
from graphs.wording.labels import Description, Facts, is_readable, label

BY_TOKEN = (Kind.TOKEN, Kind.SOURCE, *TOKEN_DIRECTIONS)  # their names do not say which token they stand for
_OF_THE_TOKEN_BEFORE = (Kind.AFTER, Kind.AFTER_TOKEN, Kind.AFTER_CLASS)
_HEADS = (Kind.HEAD, Kind.HEAD_KEY)
_NUMBERED_BY_TOKEN = (*OF_ONE_TOKEN, Kind.LOGIT)


def _when_read(word: Callable[["Component"], str]) -> str:
    """A field that is worded only when it is read. A trace makes thousands of components, and shows few."""
    return cast(str, property(word))


@dataclass(init=False, eq=False)
class Component:
    """A row or a column of a term matrix, or an end of an edge."""

    name: str = _when_read(lambda self: str(self.node))
    label: str = _when_read(lambda self: label(self.facts))
    activation: float = 1.0  # of a feature or a neuron; for a head's write from one key, the attention

    def __init__(self, facts: Facts, activation: float = 1.0) -> None:
        self.facts: Facts = facts
        self.node: NodeName = facts.node
        self.activation = activation

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Component) and self._compared == other._compared

    def __hash__(self) -> int:
        return hash(self._compared)

    @property
    def _compared(self) -> tuple[object, ...]:
        return self.node, self.facts.token, self.facts.reads_others, self.facts.twin_token, self.activation

    @property
    def kind(self) -> str:
        return self.node.kind.word

    @property
    def is_feature_or_embedding(self) -> bool:
        """Whether `features_only` keeps it: all but a bias, an error, the sink, a rest and a skip term."""
        return self.node.kind in TELLING

    @property
    def is_error(self) -> bool:
        """Whether it is what a dictionary misses, of the stream or of a sublayer."""
        return self.node.kind in ERRORS

    @property
    def is_token_feature(self) -> bool:
        return self.node.kind in TOKEN_FEATURES

    @property
    def is_labelled(self) -> bool:
        """Whether its label says what it stands for. That of a bias, an error or the sink does not."""
        return is_readable(self.facts)

    @cached_property
    def identity(self) -> str:
        """What matches it at another position. One that stands for a token matches only that token's."""
        tokens = (self.facts.token, self.facts.twin_token) if self.node.kind in BY_TOKEN else ()
        return " ".join([self.node.unit, *(str(token.id) for token in tokens if token)])


def whole_direction(component: Component) -> Component:
    """The token's direction that it is a part of, or else itself."""
    if KINDS[component.node.kind].whole not in TOKEN_DIRECTIONS:
        return component
    return Component(Facts(component.node.whole, component.facts.token))


def in_place_of(component: Component, twin: Component) -> Component:
    """A prompt's component, with the other token that the same one stands for in the twin, if any."""
    if component.identity == twin.identity:
        return component
    return Component(component.facts._replace(twin_token=twin.facts.token), component.activation)


def kinds_of(components: Sequence[Component]) -> NDArray[np.integer]:
    return np.array([component.node.kind for component in components], dtype=int)


def feature_pairs(rows: Sequence[Component], columns: Sequence[Component]) -> NDArray[np.bool_]:
    """The cells of a matrix that have a feature or an embedding on both sides."""
    return np.outer(np.isin(kinds_of(rows), TELLING), np.isin(kinds_of(columns), TELLING))


@dataclass(frozen=True, eq=False)
class Context:
    """What gives the names of one prompt's components their meaning. It makes their records."""

    token_ids: Sequence[int]
    spelling: Spelling
    describe: Callable[[Unit], Description | None]
    head_roles: Mapping[str, Sequence[str]]
    undecomposed: Container[int]  # the layers with no dictionary
    metric: str = ""  # its description, if the output is one

    def component(
        self, node: NodeName, activation: float = 1.0, read: int = -1, reads_others: bool = False
    ) -> Component:
        """`read` is the position that a whole head reads most. A node with no position is of any token."""
        kind = node.kind
        if kind in _HEADS:
            roles = self.head_roles.get(f"{node.layer}.{node.index}", ())
            token = self._token_at(read if kind == Kind.HEAD else node.key)
            return Component(Facts(node, token, reads_others, roles), activation)
        if kind in BY_EXAMPLES:
            description = self.describe((kind, node.layer, node.index))
            return Component(Facts(node, self._token_of(node), description=description), activation)
        is_whole = kind == Kind.ERROR and node.layer in self.undecomposed
        facts = Facts(node, self._token_of(node), is_whole_residual=is_whole, metric=self.metric)
        return Component(facts, activation)

    def _token_of(self, node: NodeName) -> Token | None:
        if node.kind == Kind.SOURCE:
            return self._token_at(node.index)
        there = self._token_at(node.position - (node.kind in _OF_THE_TOKEN_BEFORE))
        if node.index < 0 or node.kind not in _NUMBERED_BY_TOKEN:
            return there
        # A twin's feature, or a steered one, need not be that of the token at its position.
        is_there = there is not None and there.id == node.index and node.kind in OWN_TOKENS
        return there if is_there else Token(node.index, token_text(self.spelling(node.index)))

    def _token_at(self, position: int) -> Token | None:
        return self._tokens[position] if 0 <= position < len(self.token_ids) else None

    @cached_property
    def _tokens(self) -> list[Token]:
        texts = texts_in_context(list(map(self.spelling, self.token_ids)))
        return list(map(Token, self.token_ids, texts, range(len(texts))))
