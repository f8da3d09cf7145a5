"""What a user asks `patch` for, as patches that have been checked before any is run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from attribution.analysis.tasks.parts import Namer, Names, name_of, sides_in
from attribution.analysis.tasks.places import SINK
from attribution.analysis.tasks.task_places import places_named
from attribution.interventions.patches import At, Part, Patch
from attribution.models.model import Model
from graphs.schema.kinds import Kind
from graphs.schema.patching import EACH_PLACE, Each
from graphs.schema.wiring import HeadSide, Wiring

_UNITS = {
    "heads": "{layer}.{head}",
    "attention": "L{layer}:attention",
    "mlps": "L{layer}:mlp",
    "stream": "L{layer}:stream",
}


@dataclass(frozen=True)
class Swept:
    name: str
    layer: int
    head: int | None
    place: str | None


@dataclass
class PatchPlan:
    sources: list[Part]  # those that the user named, as are the receivers
    receivers: list[Part]
    sides: list[str]
    at: list[str]
    each: Each | None
    patches: list[Patch] = field(default_factory=list)
    swept: list[Swept] = field(default_factory=list)  # one for each patch, in a sweep

    @property
    def parts(self) -> list[Part]:
        return list(dict.fromkeys(part for p in self.patches for part in (*p.sources, *p.receivers)))

    @property
    def settings(self) -> list[object]:
        """All that the patches' results depend on."""
        vectors = [part.units.tolist() for part in self.sources if part.units is not None]
        return [
            vectors,
            *([(name_of(p), p.at) for p in (*one.sources, *one.receivers)] for one in self.patches),
        ]


def plan_patches(
    namer: Namer,
    source: Names | None,
    receiver: Names | None,
    side: Any,
    at: Any,
    each: Each | None,
    all_places: Sequence[str],
) -> PatchPlan:
    if each not in (None, *get_args(Each)):
        raise ValueError(f"a sweep cannot be of {each!r:.60}: choose one of {', '.join(get_args(Each))}")
    places = places_named(at) or [EACH_PLACE] * (each == "stream")
    is_by_place = places == [EACH_PLACE]
    if EACH_PLACE in places and not (each and is_by_place):
        raise ValueError(
            f"the place {EACH_PLACE} is for a sweep, and stands alone: say what to sweep (--each)"
        )
    sides = sides_in(side)
    wiring = Wiring.of(namer.model.extent())
    named = namer.sources(source, () if is_by_place else places)
    plan = PatchPlan(named, namer.receivers(receiver, sides), list(sides), places, each)
    if each is None:
        if not plan.sources:
            raise ValueError("there is nothing to patch: give a source (--source), or a sweep (--each)")
        plan.patches.append(_checked(wiring, plan.sources, plan.receivers, sides))
        return plan
    if plan.sources and (plan.receivers or each == "stream"):
        raise ValueError(
            "with a source, a sweep goes through the heads or the MLPs that receive it: leave out the "
            "source, or sweep those and name no receiver"
        )
    columns = [place for place in all_places if place != SINK] if is_by_place else [None]
    for unit in _units(namer.model, each):
        ends = (
            namer.receivers(unit.name, sides)
            if plan.sources
            else namer.sources(unit.name, places * (not is_by_place))
        )
        for place in columns:
            placed = ends if place is None else [replace(end, at=At((place,), by_name=True)) for end in ends]
            sources, receivers = (plan.sources, placed) if plan.sources else (placed, plan.receivers)
            reads = [wiring.depth_read(part.node) for part in receivers]
            if not reads or min(part.node.depth for part in sources) <= max(reads):
                plan.patches.append(_patch(sources, receivers, sides))
                plan.swept.append(replace(unit, place=place))
    if not plan.patches:
        end = f"after {name_of(plan.sources[0])}" if plan.sources else "before the receivers"
        raise ValueError(f"the model has no {each} {end}, so the sweep is empty: choose another")
    _check_features(plan.sources, plan.patches[0].receivers)
    return plan


def _units(model: Model, each: Each) -> list[Swept]:
    heads: Sequence[int | None] = range(model.n_heads) if each == "heads" else [None]
    return [
        Swept(_UNITS[each].format(layer=layer, head=head), layer, head, None)
        for layer in range(model.n_layers + (each == "stream"))
        for head in heads
    ]


def _patch(sources: Sequence[Part], receivers: Sequence[Part], sides: Sequence[HeadSide]) -> Patch:
    """With sides and no receiver, each source head makes those inputs from the donor's stream."""
    if not sides or any(part.side for part in receivers):
        return Patch(sources, receivers)
    if receivers or any(part.node.kind != Kind.HEAD for part in sources):
        raise ValueError(f"only a head has a {sides[0]}: give heads as the receiver, or leave the side out")
    streams = [Part.of(Kind.PROJECTION, layer) for layer in sorted({part.layer for part in sources})]
    return Patch(streams, [replace(part, side=side) for part in sources for side in sides])


def _checked(
    wiring: Wiring, sources: Sequence[Part], receivers: Sequence[Part], sides: Sequence[HeadSide]
) -> Patch:
    """Each source needs a receiver after it, and each receiver a source before it."""
    by_birth = sorted(sources, key=lambda part: part.node.depth)
    by_reading = sorted(receivers, key=lambda part: wiring.depth_read(part.node))
    for end in (0, -1) if receivers else ():
        if by_birth[end].node.depth > wiring.depth_read(by_reading[end].node):
            raise ValueError(
                f"the receiver {name_of(by_reading[end])} reads the stream before the source "
                f"{name_of(by_birth[end])} writes, so no path joins them: choose a later receiver"
            )
    _check_features(sources, receivers)
    return _patch(sources, receivers, sides)


def _check_features(sources: Sequence[Part], receivers: Sequence[Part]) -> None:
    """A sublayer's features are found from its block's input, and so would miss a patch within the block."""
    for part in (part for part in sources if part.is_feature and part.is_in_block):
        within = [other for other in sources if other.layer == part.layer and other.is_in_block]
        within += [other for other in receivers if other.layer == part.layer]
        if odd := [other for other in within if not other.is_feature or other.node.depth != part.node.depth]:
            raise ValueError(
                f"{name_of(part)} cannot be patched together with {name_of(odd[0])}, which is in the same "
                "block: patch them apart"
            )
