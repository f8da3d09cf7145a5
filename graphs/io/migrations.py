"""Bringing an older file's columns up to the present format, one version at a time.

Up to version 5 a file had its components as names and labels. Here, and nowhere else, those are read back.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from graphs.io.datasets import Columns
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import BY_EXAMPLES, Kind
from graphs.schema.names import NodeName, Unit, unplaced
from graphs.schema.tokens import quote, texts_in_context
from graphs.wording.labels import AUTOMATIC, NOT_DESCRIBED, Description

_OF_A_HEAD = re.compile(r'head \S+ from (".*")( and others)?( \(.*\))?', re.DOTALL)


def migrate(columns: Columns, version: int) -> None:
    for step in (_to_2, _to_3, _to_4, _to_5, _to_6)[version - 1 :]:
        step(columns)
    _add_extensions(columns)


def _add_extensions(columns: Columns) -> None:
    """Fills in the groups that a file of the present version need not have."""
    if not columns.under("extensions/ranking"):
        _rank_as_stored(columns)
    for group in ("extensions/findings", "extensions/patchings", "extensions/routers"):
        if not columns.under(group):
            columns.put_documents(group, [])


def _rank_as_stored(columns: Columns) -> None:
    """A trace stores its leading heads' terms first, and each is followed by those of its rivals."""
    names = "layer", "head", "query", "key"
    stored, measured = (
        list(zip(*(columns[f"{group}/{name}"].tolist() for name in names), strict=True))
        for group in ("qk", "head_effects")
    )
    effects = dict(zip(measured, columns["head_effects/effect"].tolist(), strict=True))
    firsts = {triple[:3]: triple for triple in reversed(stored)}
    ranked = [triple for triple in stored if triple == firsts[triple[:3]]]
    if len(columns["searched"]) and not len(columns["qk_twin/layer"]):
        ranked = []  # a plain graph of a residual's features, which its edges rank
    table = np.array(ranked, np.int32).reshape(-1, 4)
    columns.put("extensions/ranking", dict(zip(names, table.T, strict=True)))
    columns["extensions/ranking/effect"] = np.array([effects.get(triple, 0.0) for triple in ranked], float)


def _add_to_features(columns: Columns, names: Iterable[str]) -> None:
    blank = FeatureTable.of(Kind.FEATURE, index=columns["features/index"])
    columns.put("features", {name: getattr(blank, name) for name in names})


def _add_no_matrices(columns: Columns, group: str) -> None:
    flat = "layer head query key soft_cap components/name components/label components/activation"
    columns.put(group, {name: columns[f"qk/{name}"][:0] for name in flat.split()})
    ragged = (
        "queries keys values score_row attention_row value_norms gradient_row query_effects query_attention"
    )
    for name in ragged.split():
        columns.put_ragged(f"{group}/{name}", [], float)


def _to_2(columns: Columns) -> None:
    """Heads and neurons became nodes."""
    columns["nodes/key"] = np.full_like(columns["nodes/index"], -1)
    columns["opened"] = np.empty((0, 5), np.int32)
    _add_no_matrices(columns, "qk_writes")
    _add_to_features(
        columns, ["kind", "driving_tokens", "driving_scores", "driving_prominence", "promoted_prominence"]
    )


def _to_3(columns: Columns) -> None:
    """Token features came, and labels got tests."""
    of_tests = (f"label_{name}" for name in ("kind", "tokens", "numbers", "score", "passed"))
    _add_to_features(columns, ["related_tokens", "related_values", *of_tests])


def _to_4(columns: Columns) -> None:
    """Twins and tasks came."""
    columns["nodes/twin_activation"] = np.zeros_like(columns["nodes/activation"])
    no_change = np.zeros_like(columns["head_effects/effect"])
    columns.put("head_effects", {"twin_attention": no_change, "by_attention": no_change})
    columns.put(
        "twin_predictions", {name: columns[f"predictions/{name}"][:0] for name in ("token", "probability")}
    )
    _add_no_matrices(columns, "qk_twin")
    _add_no_matrices(columns, "qk_twin_writes")
    columns.put_documents("task", [])


def _to_5(columns: Columns) -> None:
    """Dictionaries of sublayers came."""
    _add_to_features(columns, ["destination_tokens", "destination_shares", "head_weights", "head_shares"])
    if not len(
        columns["features/index"]
    ):  # the columns of an empty table had one axis, whatever they are for
        _add_to_features(columns, [column.name for column in fields(FeatureTable)])


def _to_6(columns: Columns) -> None:
    """Components became records."""
    columns["kinds"] = np.array([], dtype=str)
    spellings = columns.spellings()
    twin = json.loads(str(columns["provenance"][0])).get("counterfactual", [])
    prompt = columns["token_ids"].tolist()
    tables = {"nodes": prompt, "qk/components": prompt, "qk_writes/components": prompt}
    tables |= {"qk_twin/components": twin, "qk_twin_writes/components": twin}
    labels: dict[Unit, str] = {}
    for table, token_ids in tables.items():
        nodes = list(map(NodeName.parse, columns[f"{table}/name"].tolist()))
        texts = columns[f"{table}/label"].tolist()
        if table != "nodes":
            numbers = ("kind", "layer", "position", "index", "key")
            columns.put(table, {name: np.array([getattr(n, name) for n in nodes], int) for name in numbers})
        _add_reads(columns, table, texts_in_context([spellings[token] for token in token_ids]))
        pairs = zip(nodes, texts, strict=True)
        labels |= {(n.kind, n.layer, n.index): text for n, text in pairs if n.kind in BY_EXAMPLES}
    _keep_labels(columns, labels, spellings)
    columns.put_documents("sweeps", [_sweep(json.loads(old)) for old in columns.byte_strings("sweeps")])
    columns.put_documents("task", [_task(json.loads(old)) for old in columns.byte_strings("task")])


def _add_reads(columns: Columns, table: str, tokens: Sequence[str]) -> None:
    """A head's label named the token that it reads, and so its first position stands for that."""
    positions = {quote(text): position for position, text in reversed(list(enumerate(tokens)))}
    rows = zip(columns[f"{table}/kind"].tolist(), columns[f"{table}/label"].tolist(), strict=True)
    matches = [_OF_A_HEAD.fullmatch(label) if kind == Kind.HEAD else None for kind, label in rows]
    columns[f"{table}/read"] = np.array([positions.get(m[1], -1) if m else -1 for m in matches], np.int32)
    columns[f"{table}/reads_others"] = np.array([bool(m and m[2]) for m in matches], bool)


def _keep_labels(columns: Columns, labels: dict[Unit, str], spellings: dict[int, bytes]) -> None:
    """Puts the components' labels in the table of features, where that does not give them already."""
    _add_to_features(columns, ["old_label"])
    table = FeatureTable(*(columns[f"features/{column.name}"] for column in fields(FeatureTable)))
    marked = {unit: text for unit, text in labels.items() if text.startswith(AUTOMATIC)}
    table = table.labelled(
        {u: text for u, text in labels.items() if u not in marked and text != NOT_DESCRIBED}
    )
    old = []
    for unit, row in table.rows().items():
        text = marked.get(unit, "").removeprefix(AUTOMATIC)
        old.append(text if text and text != Description(table, row, spellings.__getitem__).automatic else "")
    columns.put("features", vars(table) | {"old_label": np.array(old, dtype=str)})


def _sweep(sweep: dict[str, Any]) -> dict[str, Any]:
    for edit in sweep["edits"]:
        edit["kind"] = unplaced(edit["node"]).kind.word if edit["node"].startswith("L") else None
    return sweep


def _unit(name: str, label: str) -> dict[str, Any]:
    node = unplaced(name.replace("*", "0"))
    unmarked = label.removeprefix(AUTOMATIC)
    caption = (
        f"{node.layer}.{node.index}" if node.kind == Kind.HEAD else re.sub(r" \(r=[\d.]+\)", "", unmarked)
    )
    index = -1 if "*" in name else node.index
    return {
        "kind": node.kind.word,
        "layer": node.layer,
        "index": index,
        "unmarked": unmarked,
        "caption": caption,
    }


def _task(task: dict[str, Any]) -> dict[str, Any]:
    rows = [row for table in ("mlps", "features", "errors", "nodes") for row in task[table]]
    for account in task["accounts"]:
        rows += [writer for route in account["routes"] for writer in route["writers"]]
        for terms in account["terms"]:
            rows += terms["queries"] + terms["keys"]
            for pair in terms["pairs"]:
                pair |= {
                    f"{side}_unit": _unit(pair[side], pair[f"{side}_label"]) for side in ("query", "key")
                }
    for row in rows:
        row["unit"] = _unit(row["name"], row["label"])
    for row in task["heads"]:
        row["layer"], row["number"] = map(int, row["head"].split("."))
    for place in task["places"]:
        place["tokens"] = place["label"].removeprefix(f"[{place['name']}]").lstrip()
    return task
