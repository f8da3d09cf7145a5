"""A graph's pins, labels, notes and supernodes, entry by entry, so that two writers can both change them."""

from collections import defaultdict
from dataclasses import replace

from graphs.schema.annotations import Annotations
from graphs.schema.lookup import Lookup
from graphs.schema.tables import GraphData
from graphs.schema.work import TABLES, Entries, joined


def entries_of(data: GraphData) -> Entries:
    annotations = data.annotations
    return {
        "pinned": dict.fromkeys(annotations.pinned, True),
        "labels": dict(annotations.labels),
        "notes": dict(annotations.notes),
        "supernodes": {
            str(data.nodes.name(row)): name for name, rows in data.supernodes.items() for row in rows
        },
    }


def with_changes(found: Entries, changes: Entries, before: Entries) -> Entries:
    """The entries after these changes.

    `before` lists the values that each replaces. One with no such list replaces whatever is there.
    """
    result = {table: dict(found[table]) for table in TABLES}
    for table in TABLES:
        for name, value in changes[table].items():
            theirs = result[table].get(name)
            result[table][name] = joined(
                table, before.get(table, {}).get(name, [theirs]), value or None, theirs
            )
    return {table: {name: value for name, value in result[table].items() if value} for table in TABLES}


def with_entries(data: GraphData, entries: Entries) -> GraphData:
    """A node that the graph lacks is left out of its supernode."""
    row_of = Lookup(data).row_of
    supernodes = defaultdict(list)
    for node, name in entries["supernodes"].items():
        if node in row_of:
            supernodes[name].append(row_of[node])
    annotations = Annotations(list(entries["pinned"]), dict(entries["labels"]), dict(entries["notes"]))
    return replace(data, annotations=annotations, supernodes=dict(supernodes))
