"""The table of components that a page reads: what each is, what it matches, and its words."""

from collections.abc import Iterable
from typing import Any

from graphs.schema.components import Component, in_place_of, whole_direction
from graphs.schema.tables import GraphData
from graphs.wording import labels


class ComponentTable:
    """Many term matrices share their components, and so give them as rows of this."""

    def __init__(self, data: GraphData) -> None:
        self._twin = next(iter(data.contexts[1:]), None)
        self._rows: dict[Component, int] = {}
        self._records: list[dict[str, Any]] = []

    def rows(self, components: Iterable[Component]) -> list[int]:
        return list(map(self._row, components))

    def document(self) -> dict[str, list[Any]]:
        """By columns, which assets/components.js turns back into records."""
        return {name: [record[name] for record in self._records] for name in next(iter(self._records), ())}

    def _row(self, component: Component) -> int:
        if component not in self._rows:
            record = self._record(component)
            self._rows[component] = len(self._records)
            self._records.append(record)
        return self._rows[component]

    def _record(self, component: Component) -> dict[str, Any]:
        node = component.node
        whole = whole_direction(component)
        changed = component
        if self._twin is not None and component.facts.twin_token is None:
            changed = in_place_of(component, self._twin.component(node))
        return {
            "name": component.name,
            "unit": node.unit,
            "identity": component.identity,
            "kind": component.kind,
            "layer": node.layer,
            "position": node.position,
            "index": node.index,
            "key": node.key,
            "read": component.facts.read,
            "activation": float(f"{component.activation:.6g}"),
            "label": labels.unmarked(component.facts),
            "isAutomatic": labels.is_automatic(component.facts),
            "partOf": None if node.whole == node else str(node.whole),
            "direction": None if whole is component else self._row(whole),  # the token's that it is a part of
            "inDifference": None if changed is component else self._row(changed),
        }
