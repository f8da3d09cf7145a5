"""From the names that a user gives to sources, receivers and circuits that have been checked."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from attribution.analysis.tasks.faithfulness import CircuitSet
from attribution.engine.bases.subspaces import orthonormal
from attribution.engine.components import unit_id
from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.inputs.targets import Direction
from attribution.interventions.patches import EVERYWHERE, At, Part, Patch
from attribution.models.model import Model
from attribution.tracing.request import check_exists, last_write
from dictionaries.attached import Attached
from graphs.schema.kinds import FEATURES, OF_ONE_TOKEN, TOKEN_DIRECTIONS, Kind
from graphs.schema.names import NodeName, with_token_id
from graphs.schema.wiring import SIDES, HeadSide, Wiring, end_name, match_end, wires_named

Names = str | Direction | Iterable[str | Direction]
# A comma parts two names. So does a space, unless it is within a place such as `against 2` or an edge.
_BETWEEN = re.compile(r"\s*,\s*|(?<!->)\s+(?=\d+\.\d|[La]\d|m\d+\b|input|embeddings|logits)")
_WHOLE = re.compile(r"L(\d+):(stream|attention)", re.ASCII)


def names_in(given: Any, what: str) -> list[Any]:
    if given is None:
        return []
    items = listed(given, what, limits.TARGETS)
    parted = (_BETWEEN.split(item.strip()) if isinstance(item, str) else [item] for item in items)
    return [name for names in parted for name in names if not isinstance(name, str) or name]


def name_of(part: Part) -> str:
    name = end_name(part.node) + (f"<{part.side[0]}>" if part.side else "")
    if part.node.kind == Kind.PROJECTION:
        name = f"L{part.layer}:{'stream' if part.units is None else 'direction'}"
    return name if part.at == EVERYWHERE else f"{name}@{part.at.places[0]}"


def sides_in(given: Any) -> list[HeadSide]:
    sides = given.replace(",", " ").split() if isinstance(given, str) else listed(given or (), "sides", 10)
    if odd := [side for side in sides if side not in SIDES]:
        raise ValueError(f"the side is {odd[0]!r:.60}: choose query, key or value, or several of them")
    return [side for side in SIDES if side in sides]


@dataclass(frozen=True)
class Namer:
    model: Model
    dictionaries: Attached | None

    def sources(self, given: Names | None, places: Sequence[str] = ()) -> list[Part]:
        """`places` are for those that have none of their own."""
        found = []
        for name in names_in(given, "sources"):
            parts, own = self._placed(name)
            if parts[0].node.kind == Kind.METRIC:
                raise ValueError(
                    "the logits write nothing, and cannot be a source: give them as the receiver"
                )
            ats = [At((place,)) for place in own or places] or [EVERYWHERE]
            found += [replace(part, at=at) for part, at in product(parts, ats)]
        spans = {(part.layer, id(part.units)) for part in found if part.units is not None}
        if len(spans) > len(dict(spans)):
            raise ValueError(
                "two directions are of one layer, where patching one would move the other: give them as the "
                "rows of one Direction"
            )
        return list(dict.fromkeys(found))

    def receivers(self, given: Names | None, sides: Sequence[HeadSide]) -> list[Part]:
        """A head with no side, such as `<q>`, of its own receives on all of `sides`."""
        found = []
        for name in names_in(given, "receivers"):
            letter = re.search(r"<([qkv])>", name) if isinstance(name, str) else None
            parts, places = self._placed(name.replace(letter[0], "") if letter else name)
            kind = parts[0].node.kind
            if kind not in (Kind.HEAD, Kind.MLP, Kind.METRIC) or (letter and kind != Kind.HEAD):
                raise ValueError(
                    f"{name_of(parts[0])} cannot be this receiver: choose a head with its side, an MLP such "
                    "as L10:mlp, or logits"
                )
            own = [side for side in SIDES if side[0] == letter[1]] if letter else sides or SIDES
            at = At(tuple(places)) if places else EVERYWHERE
            inputs: Sequence[HeadSide | None] = own if kind == Kind.HEAD else [None]
            found += [replace(part, side=side, at=at) for part, side in product(parts, inputs)]
        return list(dict.fromkeys(found))

    def circuit(self, keep: Names) -> tuple[list[str], CircuitSet | None, list[str]]:
        """The names of what a user wants judged, its circuit, and the places that it names."""
        given = names_in(keep, "names")
        edges = [name for name in given if isinstance(name, str) and "->" in name]
        features = [node for name in given if name not in edges and (node := self._kept_feature(name))]
        if any(0 < len(some) < len(given) for some in (edges, features)):
            raise ValueError(
                "a circuit to keep has both heads and features, or edges and either, which run apart: "
                "give one kind"
            )
        if edges:
            extent = self.model.extent()
            wires = list(dict.fromkeys(wire for name in edges for wire in wires_named(extent, name)))
            if mlps := [
                end for wire in wires for end in (wire.source, wire.receiver) if end.kind == Kind.MLP
            ]:
                check_exists(self.model, None, mlps[0])
            numbers = np.array(list(map(Wiring.of(extent).number, wires)))
            names = list(map(str, wires))
            return names, CircuitSet(_joined(names), edges={(): numbers}), []
        if features := list(dict.fromkeys(features)):
            names = [feature.unit for feature in features]
            ids = {"top": list(map(unit_id, features))}
            return names, CircuitSet(_joined(names), features=ids, feature_counts=[len(names)]), []
        parts = self.sources(given)
        names = list(map(name_of, parts))
        circuit = CircuitSet(_joined(names), {(): self._outside(parts)}) if parts else None
        return names, circuit, [place for part in parts for place in part.at.places]

    def _outside(self, kept: Sequence[Part]) -> Patch:
        """All other heads, and if any MLP is kept, all other MLPs."""
        if odd := [part for part in kept if part.node.kind not in (Kind.HEAD, Kind.MLP)]:
            raise ValueError(f"{name_of(odd[0])} cannot be kept: {_KEEPABLE}")
        layers = range(self.model.n_layers)
        every = [Part.of(Kind.HEAD, *head) for head in product(layers, range(self.model.n_heads))]
        if any(part.node.kind == Kind.MLP for part in kept):
            every += [Part.of(Kind.MLP, layer) for layer in layers]
        outside = []
        for part in (part for part in every if part not in kept):
            own = (other.at.places[0] for other in kept if other.node == part.node)
            outside.append(replace(part, at=At(tuple(own), is_elsewhere=True)))
        return Patch(outside)

    def _kept_feature(self, name: object) -> NodeName | None:
        """It is one at all positions, and a `*` stands for any token."""
        node = (
            NodeName.match(f"{name.partition('@')[0].replace('*', '0')}@1") if isinstance(name, str) else None
        )
        if node is None or node.kind not in FEATURES:
            return None
        assert isinstance(name, str)
        if "@" in name or node.kind in TOKEN_DIRECTIONS or (node.kind in OF_ONE_TOKEN) != ("*" in name):
            raise ValueError(f"{name!r} cannot be kept: {_KEEPABLE}")
        check_exists(self.model, self.dictionaries, self.model.extent([self.model.bos] * 2).check_node(node))
        return NodeName(node.kind, node.layer, index=-1 if "*" in name else node.index)

    def _placed(self, given: object) -> tuple[list[Part], list[str]]:
        """What one name stands for, and its own place if it has one."""
        if isinstance(given, Direction):
            return [
                Part(NodeName(Kind.PROJECTION, int(given.layer)), units=orthonormal(self.model, given))
            ], []
        if not isinstance(given, str):
            raise ValueError(
                f"{given!r:.60} is not a name: write it as text, like '5.10', or give a Direction"
            )
        name, _, place = given.partition("@")
        return self._parts(name.strip()), [place.strip().strip("[]")] if place else []

    def _parts(self, name: str) -> list[Part]:
        model = self.model
        extent = model.extent([model.bos] * 2)
        if end := match_end(extent, name):
            if end.kind == Kind.MLP:
                check_exists(model, None, end)
            ends = {Kind.TOKEN: Part.of(Kind.PROJECTION, 0), Kind.METRIC: Part.of(end.kind, model.n_layers)}
            return [ends.get(end.kind, Part(end))]
        if whole := _WHOLE.fullmatch(name):
            layer = int(whole[1])
            if layer > (last := model.n_layers - (whole[2] == "attention")):
                raise ValueError(
                    f"{name} does not exist: {model.name or 'the model'} has it in layers 0-{last}"
                )
            heads = [Part.of(Kind.HEAD, layer, head) for head in range(model.n_heads)]
            return [Part.of(Kind.PROJECTION, layer)] if whole[2] == "stream" else heads
        node = NodeName.match(f"{with_token_id(name, extent.token_id)}@1")
        if node is None or node.kind not in (Kind.NEURON, Kind.EXPERT, *FEATURES):
            raise ValueError(
                f"{name!r:.80} names no part of the model: write one like 8.6, L8:attention, L3:mlp, "
                "L2:n1331, L5:f732, L5:stream, embeddings or logits, with any place after an @"
            )
        check_exists(model, self.dictionaries, extent.check_node(node))
        return [Part(node, last_write=last_write(self.dictionaries, node))]


_KEEPABLE = (
    "give heads such as 9.9 or 9.9@last, MLPs such as L0:mlp, edges such as 8.6->9.9<q>, or features with "
    "no position, such as L5:f732, L5:onc12 or L5:on*"
)


def _joined(names: Iterable[str]) -> str:
    return ",".join(sorted(names))
