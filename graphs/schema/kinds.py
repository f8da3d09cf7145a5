"""The kinds of node, in one table that names, files, exports, the engine and the viewer all read.

A *depth* counts sublayers. `x_l` is at depth `2l`, and the stream after block `l`'s attention at `2l + 1`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal


class Kind(IntEnum):
    """The numbers are part of the file format. A new kind takes the next, and needs no new version of it."""

    TOKEN = 0
    POSITION = 1
    FEATURE = 2
    ERROR = 3
    BIAS = 4
    SINK = 5
    LOGIT = 6
    DIRECTION = 7
    QUERY = 8  # one side of an attention score
    KEY = 9
    HEAD_KEY = 10  # what one head writes from one key
    HEAD = 11  # the sum of that over its keys
    NEURON = 12
    MLP = 13  # the sum of its neurons
    MLP_REST = 14  # the sum of the neurons that are not listed beside it
    ON = 15  # the direction of the token at a position. It is no node, but the sum of the next two kinds
    ON_TOKEN = 16  # what the token's classes leave of that
    ON_CLASS = 17
    AFTER = 18  # the same three, for the token before
    AFTER_TOKEN = 19
    AFTER_CLASS = 20
    POSITION_FEATURE = 21  # the position's direction in a layer after the embeddings
    SAYS = 22  # what the stream holds where an earlier token is about to be repeated
    METRIC = 23  # a function of the logits
    ATTN_FEATURE = 24  # of an SAE of attention's output, or of a multi-token transcoder
    ATTN_ERROR = 25
    ATTN_REST = 26  # the sum of a multi-token transcoder's weaker features
    MLP_FEATURE = 27  # of a transcoder, or of an SAE of the MLP's output
    MLP_ERROR = 28
    SKIP = 29  # a transcoder's skip term
    REST = 30  # on one side of a stored term matrix, the sum of the features that are not listed
    # The rest are no nodes of a graph.
    SOURCE = 31  # what came from the token at the position `index`
    SOURCE_POSITIONS = 32  # from the learned position embeddings
    SOURCE_REST = 33  # from the tokens that are not listed
    PROJECTION = 34  # of a residual, on one of the user's directions
    PROJECTION_REST = 35  # all that the stream has besides those
    DISTANCE = 36  # one side of the term that ALiBi adds to a score
    # These are nodes again.
    EXPERT = 37  # of a mixture: the sum of its neurons
    EXPERT_REST = 38  # the sum of those that are not listed beside it

    @property
    def word(self) -> str:
        return self._name_.lower()


KIND_BITS = 7  # of the engine's ids for nodes, and of a file's column of kinds
if len(Kind) > 2**KIND_BITS:
    raise OverflowError(f"there are {len(Kind)} kinds, and ids hold {2**KIND_BITS}: raise KIND_BITS")


# A unit is a part of the model's computation that has inputs. A readout is no component: it reads one layer
# directly, and counts as the layer above it.
Role = Literal["embedding", "unit", "source", "error", "constant", "readout"]


@dataclass(frozen=True)
class Traits:
    template: str  # of its name, without `L5:` and any position. `read` is the layer below `layer`
    role: Role
    sublayer: Literal["attention", "mlp"] | None = None  # of block `layer`, if that writes it
    whole: Kind | None = None  # the sum that it is a part of
    described: bool = False  # a graph carries what it fires on and promotes
    measured: bool = False  # it is a token feature, whose direction was measured and not learned
    splits: bool = False  # a dictionary of its sublayer gives it

    @property
    def depth_offset(self) -> int:
        """It is born at depth `2 * layer + depth_offset`."""
        return {None: 0, "attention": 1, "mlp": 2}[self.sublayer]


def _part_of(direction: Kind, template: str) -> Traits:
    return Traits(template, "unit", whole=direction, described=True, measured=True)


KINDS = {
    Kind.TOKEN: Traits("token", "embedding"),
    Kind.POSITION: Traits("position", "embedding"),
    Kind.FEATURE: Traits("f{index}", "unit", described=True),
    Kind.ERROR: Traits("error", "error"),
    Kind.BIAS: Traits("bias", "constant"),
    Kind.SINK: Traits("sink", "constant"),
    Kind.LOGIT: Traits("logit:{index}", "readout"),
    Kind.DIRECTION: Traits("direction:{read}", "readout"),
    Kind.QUERY: Traits("query:{read}.{index}", "readout"),
    Kind.KEY: Traits("key:{read}.{index}", "readout"),
    Kind.HEAD_KEY: Traits("h{index}k{key}", "unit", "attention", Kind.HEAD),
    Kind.HEAD: Traits("h{index}", "unit", "attention"),
    Kind.NEURON: Traits("n{index}", "unit", "mlp", Kind.MLP, described=True),
    Kind.MLP: Traits("mlp", "unit", "mlp"),
    Kind.MLP_REST: Traits("mlp_rest", "unit", "mlp", Kind.MLP),
    Kind.ON: Traits("on", "unit", measured=True),
    Kind.ON_TOKEN: _part_of(Kind.ON, "on{index}"),
    Kind.ON_CLASS: _part_of(Kind.ON, "onc{index}"),
    Kind.AFTER: Traits("after", "unit", measured=True),
    Kind.AFTER_TOKEN: _part_of(Kind.AFTER, "after{index}"),
    Kind.AFTER_CLASS: _part_of(Kind.AFTER, "afterc{index}"),
    Kind.POSITION_FEATURE: Traits("position", "unit", measured=True),
    Kind.SAYS: Traits("says{index}", "unit", measured=True),
    Kind.METRIC: Traits("metric:{read}", "readout"),
    Kind.ATTN_FEATURE: Traits("a{index}", "unit", "attention", described=True, splits=True),
    Kind.ATTN_ERROR: Traits("attn_error", "error", "attention", splits=True),
    Kind.ATTN_REST: Traits("attn_rest", "unit", "attention", splits=True),
    Kind.MLP_FEATURE: Traits("t{index}", "unit", "mlp", described=True, splits=True),
    Kind.MLP_ERROR: Traits("mlp_error", "error", "mlp", splits=True),
    Kind.SKIP: Traits("skip", "unit", "mlp", splits=True),
    Kind.REST: Traits("rest", "constant"),
    Kind.SOURCE: Traits("from{index}", "source"),
    Kind.SOURCE_POSITIONS: Traits("from_positions", "source"),
    Kind.SOURCE_REST: Traits("from_rest", "constant"),
    Kind.PROJECTION: Traits("d{index}", "source"),
    Kind.PROJECTION_REST: Traits("d_rest", "source"),
    Kind.DISTANCE: Traits("distance", "source"),
    Kind.EXPERT: Traits("e{index}", "unit", "mlp", Kind.MLP),
    Kind.EXPERT_REST: Traits("e{index}_rest", "unit", "mlp", Kind.MLP),
}


def _with_role(*roles: Role) -> tuple[Kind, ...]:
    return tuple(kind for kind, traits in KINDS.items() if traits.role in roles)


EMBEDDINGS = _with_role("embedding")
UNITS = _with_role("unit")
READOUTS = _with_role("readout")
ERRORS = _with_role("error")
NAMED = _with_role("embedding", "unit", "source")  # all components but errors, biases and the sink
# Those whose label says something.
TELLING = tuple(kind for kind in NAMED if kind not in (Kind.ATTN_REST, Kind.SKIP))
TARGETS = _with_role("unit", "error")  # the components that edges lead into
OF_SUBLAYERS = tuple(kind for kind, traits in KINDS.items() if traits.sublayer)
DICTIONARY_PARTS = tuple(kind for kind in OF_SUBLAYERS if KINDS[kind].splits)
WRITES = tuple(
    kind for kind in OF_SUBLAYERS if kind not in DICTIONARY_PARTS
)  # the model's own heads, neurons and MLPs
RESTS = {Kind.MLP: Kind.MLP_REST, Kind.EXPERT: Kind.EXPERT_REST}  # what a sum is once it has lost neurons
DESCRIBED = tuple(kind for kind, traits in KINDS.items() if traits.described)
TOKEN_FEATURES = tuple(kind for kind, traits in KINDS.items() if traits.measured)
TOKEN_DIRECTIONS = (Kind.ON, Kind.AFTER)
OWN_TOKENS = (Kind.ON_TOKEN, Kind.AFTER_TOKEN)  # their number is a token id
OF_ONE_TOKEN = (*OWN_TOKENS, Kind.SAYS)
CLASSES = (Kind.ON_CLASS, Kind.AFTER_CLASS)
SUBLAYER_FEATURES = (Kind.ATTN_FEATURE, Kind.MLP_FEATURE)
LEARNED = (Kind.FEATURE, *SUBLAYER_FEATURES)
BY_EXAMPLES = (*LEARNED, *CLASSES, Kind.NEURON)  # those whose label comes from a description
FEATURES = (*LEARNED, *TOKEN_FEATURES)
DEPTH_OFFSETS = [KINDS[kind].depth_offset for kind in Kind]

NO_DICTIONARIES = "none"
# By the kind of dictionaries: the components that stay in the stream once they are born. Any other is a
# component of one layer alone.
LASTING: dict[str, tuple[Kind, ...]] = {
    "sae": (),
    "tokens": (),  # token features, and no dictionary
    "crosscoder": (Kind.FEATURE,),
    "transcoder": (*EMBEDDINGS, *OF_SUBLAYERS),  # any dictionaries of sublayers
    NO_DICTIONARIES: (*EMBEDDINGS, *WRITES),
}
