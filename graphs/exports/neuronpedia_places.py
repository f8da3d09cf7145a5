"""Where a graph belongs on Neuronpedia: its model's id, its features' sources, and the row of each node.

The page has a row for the embeddings, one for each block and one for the logits. It draws a node of layer `l`
in row `l + 1`, or for `gpt2-small` in row `l`, and puts the logits one layer above the highest node. It takes
a feature's dashboard from the source `{layer}-{source set}`.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import PurePath

from graphs.schema.kinds import LEARNED, Kind
from graphs.schema.names import NodeName, unplaced
from graphs.schema.tables import Provenance

_ID = re.compile(r"[A-Za-z0-9_.-]+")
# From a name on Hugging Face, in lower case. Any other name is the same there.
_MODEL_IDS = (
    (r"gpt2", "gpt2-small"),
    (r"(gemma-3-\d+b)-pt", r"\1"),
    (r"(?:meta-)?llama-(3(?:\.\d)?-\d+b)(-instruct)?", r"llama\1\2"),
    (r"((?:llama3|qwen2\.5).*)-instruct", r"\1-it"),
)
# For these the page shows the dashboards of a default set, where a graph names none.
_WITH_DEFAULT_SOURCES = ("gemma-2-2b", "gemma-3-4b-it", "gemma-3-27b-it", "qwen3-1.7b", "qwen3-4b")


@dataclass(frozen=True)
class TokenPositions:
    model_id: str
    source_set: str | None  # of the residual stream's features, or the MLPs'
    attention_source_set: str | None
    shift: int  # from the row where a node belongs to the layer that the page is told
    unlisted: frozenset[int] = frozenset()  # the depths whose dictionaries are not of those sets

    def layer(self, node: NodeName) -> int:
        """The embeddings are in row 0, and what block `b` writes or puts out is in row `b + 1`."""
        return max(0, (node.depth + 1) // 2 + self.shift)

    def keeps_number(self, node: NodeName) -> bool:
        """Whether its own number would bring up its own dashboard, or else none."""
        if node.kind not in LEARNED or node.depth in self.unlisted:
            return False
        if self.attention_source_set if node.kind == Kind.ATTN_FEATURE else self.source_set:
            return True
        return not (self.source_set or self.attention_source_set or self.model_id in _WITH_DEFAULT_SOURCES)


def places(made: Provenance, model_id: str | None, source_set: str | None) -> TokenPositions:
    """What is not given comes from the ids of published dictionaries, or from the model's name."""
    for what, given in (("model id", model_id), ("source set", source_set)):
        if given is not None and not _ID.fullmatch(given):
            raise ValueError(f"{given!r} is no {what} of Neuronpedia's: use letters, digits, _, . and -")
    models = {full.partition("/")[0] for full in made.neuronpedia.values()}
    model_id = model_id or min(models, default=None) or _model_id(made.model)
    shift = 0 if model_id == "gpt2-small" else -1

    sets: dict[bool, set[str]] = {False: set(), True: set()}  # by whether they are attention's
    shifts = set()
    for start, full in made.neuronpedia.items():
        node = unplaced(f"{start}0")
        number, _, name = full.partition("/")[2].partition("-")
        sets[node.kind == Kind.ATTN_FEATURE].add(name)
        shifts.add(int(number) - (node.depth + 1) // 2 if number.isdecimal() else 1)
    # A row may move down to meet its source's number. Moved up, the logits would fall off the page.
    if (
        len(shifts) > 1
        or max(shifts, default=shift) > shift
        or any(len(named) > 1 for named in sets.values())
    ):
        warnings.warn(
            "Neuronpedia's page cannot show these dictionaries' dashboards, because they are not one source "
            "set that is numbered as its rows are. The features keep their labels",
            stacklevel=2,
        )
        return TokenPositions(model_id, source_set, None, shift)
    if not shifts:  # only its name says whether a set is numbered by the block before a layer
        return TokenPositions(model_id, source_set, None, -1 if "post" in (source_set or "") else shift)
    listed = {unplaced(f"{start}0").depth for start in made.neuronpedia}
    unlisted = frozenset(range(2 * made.n_layers + 1)) - listed
    source_set = source_set or min(sets[False], default=None)
    return TokenPositions(model_id, source_set, min(sets[True], default=None), shifts.pop(), unlisted)


def _model_id(model: str) -> str:
    name = PurePath(model).name.lower()
    for pattern, replacement in _MODEL_IDS:
        name = re.sub(f"^{pattern}$", replacement, name)
    return "-".join(_ID.findall(name)) or "model"
