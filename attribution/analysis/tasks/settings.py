"""What a user asks of a task besides its prompts, checked before any is run."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from attribution.analysis.tasks.faithfulness import Circuits
from attribution.engine.components import unit_id
from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.models.model import Model
from attribution.tracing.request import check_exists
from dictionaries.attached import Attached
from graphs.schema.kinds import FEATURES, OF_ONE_TOKEN, TOKEN_DIRECTIONS
from graphs.schema.names import Head, NodeName, whole_number

Names = str | Iterable[str]


@dataclass(frozen=True)
class Settings:
    steps: int | None
    leading: int
    sizes: tuple[int, ...]  # of the circuits of heads on the curve
    held_out: float
    seed: int
    min_usable: float = field(repr=False)  # it changes no result, so a task's key leaves it out


def checked_settings(
    model: Model,
    steps: int | None,
    leading: int,
    sizes: Iterable[int] | None,
    held_out: float,
    seed: int,
    min_usable: float,
) -> Settings:
    n_heads = model.n_layers * model.n_heads
    if not n_heads:
        raise ValueError(f"{model.name or 'the model'} has no heads for a task to rank: use another")
    if not 0 <= whole_number(leading, "a number of leading heads") <= limits.LEADING_HEADS:
        raise ValueError(f"leading is {leading}: give from 0 to {limits.LEADING_HEADS} heads")
    if not (isinstance(held_out, int | float) and 0 <= held_out < 1):
        raise ValueError(f"held_out is {held_out!r}: give a share of the prompts, from 0 to below 1")
    if not (isinstance(min_usable, int | float) and 0 <= min_usable <= 1):
        raise ValueError(f"min_usable is {min_usable!r}: give a share of the rows, from 0 to 1")
    counts = _usual_sizes(n_heads)
    if sizes is not None:
        counts = [whole_number(size, "a size") for size in listed(sizes, "sizes", limits.SIZES)]
    if odd := [count for count in counts if not 0 <= count <= n_heads]:
        raise ValueError(f"a circuit cannot have {odd[0]} heads: give sizes from 0 to {n_heads}")
    ascending = tuple(sorted(set(counts)))
    return Settings(
        steps,
        min(int(leading), n_heads),
        ascending,
        float(held_out),
        whole_number(seed, "a seed"),
        min_usable,
    )


def _usual_sizes(n_heads: int) -> list[int]:
    """Each is the sum of the two before, so they are evenly spaced on a logarithmic axis."""
    sizes = [0, 1, 2, 4]
    while sizes[-1] < n_heads:
        sizes.append(sizes[-1] + sizes[-2])
    return [size for size in sizes if size < 0.75 * n_heads] + [n_heads]


def named_circuit(
    model: Model, dictionaries: Attached | None, keep: Names
) -> tuple[list[str], Circuits | None]:
    """The names of the heads, or of the features, that a user wants judged, and their circuit."""
    given = keep.replace(",", " ").split() if isinstance(keep, str) else listed(keep, "names", limits.TARGETS)
    members = list(dict.fromkeys(_member(model, dictionaries, name) for name in given))
    heads = [member for member in members if isinstance(member, Head)]
    features = [member for member in members if isinstance(member, NodeName)]
    if heads and features:
        raise ValueError("a circuit to keep has both heads and features, which run apart: give one kind")
    names = [*map(str, heads), *(feature.unit for feature in features)]
    name = ",".join(sorted(names))
    if features:
        return names, Circuits(name, features=list(map(unit_id, features)), feature_counts=[len(features)])
    return names, Circuits(name, heads, [len(heads)]) if heads else None


def _member(model: Model, dictionaries: Attached | None, name: str) -> Head | NodeName:
    if Head.match(name) or not (isinstance(name, str) and name.startswith("L")):
        return model.extent().head(name)
    node = NodeName.match(f"{name.replace('*', '0')}@1")
    if (
        node is None
        or node.kind not in FEATURES
        or node.kind in TOKEN_DIRECTIONS
        or (node.kind in OF_ONE_TOKEN) != ("*" in name)
    ):
        raise ValueError(
            f"{name!r} cannot be kept: give heads such as 9.9, or features with no position, such as "
            "L5:f732, L5:onc12 or L5:on*"
        )
    check_exists(model, dictionaries, model.extent([model.bos] * 2).check_node(node))
    return NodeName(node.kind, node.layer, index=-1 if "*" in name else node.index)
