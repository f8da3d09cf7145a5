"""A graph's data, column by column, as its file holds it.

docs/reference/file-formats.md describes each column.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphs.schema.annotations import Annotations, Snapshot
from graphs.schema.components import Component, Context, in_place_of
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import DEPTH_OFFSETS, DESCRIBED, LASTING, NO_DICTIONARIES, Kind
from graphs.schema.metrics import Metric
from graphs.schema.names import Extent, Head, NodeName, Triple, Unit
from graphs.schema.patching import Patching
from graphs.schema.records import Prediction
from graphs.schema.routers import RouterChoice
from graphs.schema.sweeps import Sweep
from graphs.schema.tasks import TaskResult
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import quote, texts_in_context, token_text
from graphs.schema.why import Findings
from graphs.wording.labels import Description

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

Mask = NDArray[np.bool_]
# By their basis, and by whether they are of the `prompt` or of the `twin`, which has the same triples.
TermTables = dict[tuple[str, str], dict[Triple, TermMatrix]]


@dataclass(frozen=True)
class SublayerFit:
    """How well one sublayer's dictionary predicts its output on a graph's prompt."""

    layer: int  # its block
    sublayer: str  # attention or mlp
    dictionary: str  # such as transcoder or attention SAE
    reads: str  # the place of its input
    variance_explained: float | None
    l0: float


@dataclass(frozen=True)
class Provenance:
    """What a graph was made from: enough to load it again, and what a reader has to be told."""

    qktrace_version: str
    model: str
    model_fingerprint: str
    n_layers: int
    n_heads: int
    windows: list[int | None]  # by block: how many keys a query sees, if not all
    dtype: str  # of the engine's numbers
    weights_dtype: str  # that the model's weights were held in
    dictionaries: str  # the folder, or the release; empty for SAE objects, and where there are none
    dictionaries_kind: str  # sae, crosscoder, transcoder, none, or tokens for token features alone
    dictionaries_fingerprint: str
    head_roles: dict[str, list[str]]  # for the heads whose scores on repeated random tokens are clear
    focus: list[str]  # the prompts that the dictionaries were focused on
    focused_share: float  # of this prompt's tokens, those that are in a focus prompt
    request: str  # a hash of the prompt, the target and the settings that were asked for
    position: int  # whose next token the predictions are for
    reading: str
    max_nodes: int | None
    n_candidates: int  # the nodes that the graph would have without a budget
    undecomposed: list[int]  # the layers with no dictionary, where the error is the whole residual
    variance_explained: list[float | None]  # on this prompt, for layers 1..L
    added_to_older: list[float]  # with a crosscoder, the share of blocks 1..L-1's output that is in no edge
    warnings: list[str]
    revisions: list[str]  # how the graph has been pruned, expanded or labelled since it was traced
    parallel: bool = False  # a block's MLP reads the block's input, not the stream after attention
    # `trained` if the dictionaries learned what token features leave, `fitted` if those were fitted to the
    # dictionaries' errors or stand alone, and empty if the graph has none.
    token_features: str = ""
    by_token_features: list[float] = field(default_factory=list)  # their part of `variance_explained`
    model_weights: list[str] = field(default_factory=list)  # hashes of every weight, which older files lack
    model_settings: dict[str, str] = field(default_factory=dict)  # likewise, of its config and tokenizer
    other_weights: bool = False  # the dictionaries were trained on other weights, and the user allowed that
    target_weights: list[float] = field(default_factory=list)  # of the targets' logits, if the user gave any
    attention_effect: float | None = None  # the absolute effect of all attention between positions
    metric: Metric | None = None  # what the graph explains, if its output is a metric
    # A twin's token ids. The effects and the edges are then the prompt's less the twin's.
    counterfactual: list[int] = field(default_factory=list)
    steps: int = 0  # over which the gradients were integrated; 0 for the prompt's own
    steps_were_added: bool = False  # where the first steps' sum did not close, so they are of unequal widths
    explained: list[float] = field(default_factory=list)  # with a twin: `T` on the prompt and on the twin
    # With a twin: the effect of the changed tokens, which estimates the change.
    embedding_effect: float | None = None
    # With dictionaries of sublayers: one row for each of them.
    sublayers: list[SublayerFit] = field(default_factory=list)
    dictionaries_dtype: str = "float32"  # or the half precision that published ones were rounded to
    # Neuronpedia's ids for published dictionaries, by how their features' names start, such as `L5:f`.
    neuronpedia: dict[str, str] = field(default_factory=dict)
    model_revision: str = ""  # its branch, tag or commit on the hub, unless that is main
    first_position: int = 1  # that has components: 0 if the prompt starts with a real token and not with BOS

    @property
    def is_by_sublayer(self) -> bool:
        """Whether its nodes are parts of what sublayers write, and stay in the stream."""
        return Kind.TOKEN in LASTING[self.dictionaries_kind]

    @property
    def basis(self) -> str:
        """What the graph's nodes are: `features` of dictionaries, or the `writes` of heads and neurons."""
        return "writes" if self.dictionaries_kind == NO_DICTIONARIES else "features"


@dataclass(frozen=True, eq=False)
class Tokens:
    """Next tokens, with their probabilities."""

    token: Ints
    probability: Floats


@dataclass(frozen=True, eq=False)
class Nodes:
    """The outputs, which are what the graph explains, stand first."""

    kind: Ints
    layer: Ints  # for a logit, a direction or a side of a score, one more than the layer that it reads
    position: Ints
    index: Ints  # the number of a feature, a class, a neuron or a head, or a token id; otherwise -1
    key: Ints  # the position that a head's write is from; otherwise -1
    read: Ints  # the position that a whole head reads most; otherwise -1
    reads_others: Mask  # that is under half of what it reads
    activation: Floats
    twin_activation: Floats  # zero where there is no twin
    effect: Floats
    frozen_effect: Floats
    value: Floats  # what a target's reading finds in the forward pass
    constant: Floats  # the part of `value` that comes from no source
    dropped: Floats  # the signed incoming weight from sources that were not kept
    dropped_abs: Floats  # node x source kind: its absolute weight

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def depth(self) -> Ints:
        """Where each is born. Every edge leads to a greater depth."""
        return 2 * self.layer + np.take(DEPTH_OFFSETS, self.kind)

    @property
    def block(self) -> Ints:
        """The block that each one's incoming edges go through."""
        return (self.depth - 1) // 2

    def placed(self, i: int | np.integer) -> NodeName:
        """A row's name, with the layer and the position that a logit's name leaves out."""
        numbers = (int(column[i]) for column in (self.layer, self.position, self.index, self.key))
        return NodeName(Kind(self.kind[i]), *numbers)

    def name(self, i: int | np.integer) -> NodeName:
        node = self.placed(i)
        return NodeName(node.kind, index=node.index) if node.kind == Kind.LOGIT else node


@dataclass(frozen=True, eq=False)
class Edges:
    """An edge goes through its target's block. An edge into a readout is all residual."""

    source: Ints  # rows of Nodes
    target: Ints
    weight: Floats
    residual: Floats
    mlp: Floats
    heads: Floats  # edge x head
    heads_direct: Floats  # edge x head

    def __len__(self) -> int:
        return len(self.source)


@dataclass(frozen=True, eq=False)
class HeadEffects:
    """(head, query, key) triples by size of effect, without BOS and self-attention."""

    layer: Ints
    head: Ints
    query: Ints
    key: Ints
    attention: Floats
    effect: Floats
    twin_attention: Floats  # these two are zero where there is no twin
    by_attention: Floats  # the part of the effect that comes from the change in attention, not in the value

    def rows_of(self, triple: Triple) -> Ints:
        """The row of that triple, or none if it is not listed."""
        names = np.column_stack([self.layer, self.head, self.query, self.key])
        return np.flatnonzero((names == (*triple.head, triple.query, triple.key)).all(1))


@dataclass(frozen=True, eq=False)
class Ranking:
    """The heads that gradients alone put first, in order, each with one query and key."""

    layer: Ints
    head: Ints
    query: Ints
    key: Ints
    effect: Floats

    @property
    def triples(self) -> list[Triple]:
        columns = (column.tolist() for column in (self.layer, self.head, self.query, self.key))
        return [Triple(Head(layer, head), *ends) for layer, head, *ends in zip(*columns, strict=True)]


@dataclass(frozen=True, eq=False)
class Cosines:
    """Pairs of nodes, or of term matrices."""

    first: Ints  # their rows
    second: Ints
    cosine: Floats


@dataclass(frozen=True, eq=False)
class GraphData:
    provenance: Provenance
    token_ids: list[int]
    spellings: dict[int, bytes]  # of every token that the graph mentions
    predictions: Tokens
    targets: Tokens  # no rows if the outputs are not logits
    against: Tokens  # one row, or none where the mean logit is subtracted
    direction: Floats  # the user's vector, if that is the output
    output_weights: Floats  # where influence starts: one for each of the first nodes
    nodes: Nodes
    edges: Edges
    effect_sizes: Floats  # layer x source kind: the absolute effects of all candidates, kept or not
    node_cosines: Cosines  # nodes of one kind at one position, in different layers, whose vectors are alike
    supernodes: dict[str, list[int]]  # rows of Nodes
    head_effects: HeadEffects
    stored_matrices: TermTables
    opened: Ints  # row x (kind, layer, position, index, key): the heads' keys and neurons that stand alone
    searched: Ints  # rows of the matrices whose strongest inhibitory term is on a stored key
    term_cosines: Cosines  # matrices of different heads at one pair of positions
    features: FeatureTable  # those of the nodes and of the matrices
    sweeps: list[Sweep]
    annotations: Annotations
    twin_predictions: Tokens  # no rows where there is no twin
    ranking: Ranking
    why: Findings | None = None  # the tests of its heads, if they were run
    routers: list[RouterChoice] = field(default_factory=list)  # the terms behind some experts' choice
    task: TaskResult | None = None  # the study of many prompts, of which this graph's is an example
    patchings: list[Patching] = field(default_factory=list)  # sweeps over that task's prompts
    # What a later release put in the file: by group, its columns or keys. They are saved again as they are.
    extensions: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    function: Callable[[Any], Any] | None = None  # the metric, if it is the user's own. It is not saved
    files: Mapping[Path, Snapshot] = field(default_factory=dict)  # that it came from or went to; not saved

    @property
    def n_outputs(self) -> int:
        return len(self.output_weights)

    @cached_property
    def tokens(self) -> list[str]:
        return texts_in_context([self.spellings[token] for token in self.token_ids])

    @cached_property
    def twin_tokens(self) -> list[str]:
        return texts_in_context([self.spellings[token] for token in self.provenance.counterfactual])

    @cached_property
    def contexts(self) -> list[Context]:
        return contexts(self.provenance, self.token_ids, self.spellings, self.features)

    def component(self, row: int | np.integer) -> Component:
        """That of a node. A token that a twin has changed says to what."""
        nodes = self.nodes
        prompt, *twin = self.contexts
        node = nodes.placed(row)
        found = prompt.component(
            node, float(nodes.activation[row]), int(nodes.read[row]), bool(nodes.reads_others[row])
        )
        return in_place_of(found, twin[0].component(node)) if twin and node.kind == Kind.TOKEN else found

    def matrices_in(self, basis: str, whose: str = "prompt") -> dict[Triple, TermMatrix]:
        return self.stored_matrices.get((basis, whose), {})

    @property
    def matrices(self) -> dict[Triple, TermMatrix]:
        """The prompt's, in the basis of the graph's nodes."""
        return self.matrices_in(self.provenance.basis)

    @property
    def prompt_matrices(self) -> list[tuple[Triple, TermMatrix]]:
        """The prompt's own, in every basis."""
        tables = (table for (_, whose), table in self.stored_matrices.items() if whose == "prompt")
        return [entry for table in tables for entry in table.items()]

    @property
    def described_matrices(self) -> list[TermMatrix]:
        """Those whose features the graph has to describe."""
        return matrices_of(self.stored_matrices)

    def text_of(self, token: int) -> str:
        return token_text(self.spellings[token])

    def listed(self, table: Tokens) -> list[Prediction]:
        """The records of `predictions`, `targets` or `against`."""
        pairs = zip(table.token.tolist(), table.probability.tolist(), strict=True)
        return [Prediction(self.text_of(token), token, probability) for token, probability in pairs]

    @property
    def extent(self) -> Extent:
        provenance = self.provenance
        sizes = provenance.n_layers, provenance.n_heads, len(self.token_ids)
        token_id = partial(_token_in, [*self.token_ids, *provenance.counterfactual], self.spellings)
        return Extent(
            provenance.model,
            *sizes,
            provenance.windows,
            provenance.parallel,
            token_id,
            provenance.first_position,
        )


def contexts(
    provenance: Provenance, token_ids: list[int], spellings: Mapping[int, bytes], features: FeatureTable
) -> list[Context]:
    """The prompt's, and then any twin's."""
    spelling = spellings.__getitem__
    descriptions = {unit: Description(features, row, spelling) for unit, row in features.rows().items()}
    metric = provenance.metric.description if provenance.metric else ""
    return [
        Context(ids, spelling, descriptions.get, provenance.head_roles, provenance.undecomposed, metric)
        for ids in (token_ids, provenance.counterfactual)
        if ids
    ]


def relabelled(data: GraphData, labels: Mapping[Unit, str]) -> GraphData:
    """The graph with these labels on its features."""
    data = replace(data, features=data.features.labelled(labels))

    def side(components: Sequence[Component]) -> tuple[Component, ...]:
        describe = data.contexts[0].describe
        descriptions = (describe((c.node.kind, c.node.layer, c.node.index)) for c in components)
        return tuple(
            Component(component.facts._replace(description=description), component.activation)
            for component, description in zip(components, descriptions, strict=True)
        )

    tables = {
        name: {triple: replace(m, queries=side(m.queries), keys=side(m.keys)) for triple, m in table.items()}
        for name, table in data.stored_matrices.items()
    }
    return replace(data, stored_matrices=tables)


def matrices_of(tables: TermTables) -> list[TermMatrix]:
    return [matrix for table in tables.values() for matrix in table.values()]


def identity(provenance: Provenance) -> str:
    """Equal for two graphs of one request on the very same weights, however they were pruned since."""
    return "-".join([provenance.request, *(text.partition(":")[2] for text in provenance.model_weights[:1])])


def same_graph(first: GraphData, second: GraphData) -> bool:
    """Whether they have one request and one model. Where no hash covers a config, predictions show it."""
    provenance = first.provenance, second.provenance
    if provenance[0].request != provenance[1].request:
        return False
    if provenance[0].model_settings:
        return True
    if (
        provenance[0].model_weights
        and provenance[1].model_weights
        and identity(provenance[0]) != identity(provenance[1])
    ):
        return False
    return np.allclose(first.predictions.probability, second.predictions.probability, rtol=0.01, atol=1e-6)


def _token_in(prompt: Sequence[int], spellings: Mapping[int, bytes], text: str) -> int:
    """A graph has the token features of its prompt's tokens alone."""
    alike = sorted({token for token in prompt if token_text(spellings[token]) == text})
    if len(alike) > 1:
        raise ValueError(f"the tokens {alike[0]} and {alike[1]} both read {quote(text)}: name one by its id")
    if alike:
        return alike[0]
    spaced = f" {text}"
    has_spaced = any(token_text(spellings[token]) == spaced for token in prompt)
    remedy = f"it has {quote(spaced)}" if has_spaced else "choose one that it has"
    raise ValueError(f"the graph's prompt has no token {quote(text)}: {remedy}")


def units_in(matrices: Iterable[TermMatrix]) -> set[Unit]:
    """The features and neurons among the matrices' components."""
    distinct_sides = {id(side): side for matrix in matrices for side in (matrix.queries, matrix.keys)}
    nodes = (component.node for side in distinct_sides.values() for component in side)
    return {(node.kind, node.layer, node.index) for node in nodes if node.kind in DESCRIBED}


def shown_units(nodes: Nodes, matrices: Iterable[TermMatrix]) -> set[Unit]:
    """The features and neurons that a graph has to carry a description of."""
    rows = np.isin(nodes.kind, DESCRIBED)
    columns = map(Kind, nodes.kind[rows].tolist()), nodes.layer[rows].tolist(), nodes.index[rows].tolist()
    return units_in(matrices).union(zip(*columns, strict=True))


Table = TypeVar("Table", bound=Any)


def stacked(tables: Sequence[Table]) -> Table:
    """Tables of one kind, end to end."""
    names = (column.name for column in fields(tables[0]))
    return replace(tables[0], **{name: np.concatenate([getattr(t, name) for t in tables]) for name in names})


def taken(table: Table, rows: Ints | Mask) -> Table:
    return replace(table, **{column.name: getattr(table, column.name)[rows] for column in fields(table)})
