"""A graph as the JSON that the page reads. assets/unpack.js undoes the packing of its arrays."""

import base64
import hashlib
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphs.analysis.influence import all_incoming
from graphs.analysis.info import Info, info
from graphs.analysis.lists import NodeList
from graphs.explanation import explain
from graphs.qk.sources import StoredTerms
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import BY_EXAMPLES, ERRORS, KINDS, READOUTS, TELLING, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.records import Prediction
from graphs.schema.softmax import log_weight_of_others
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import Floats, GraphData, Ints, identity
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import as_typed, is_split, printable, readable, texts_in_context
from graphs.schema.why import RIVALS
from graphs.viewer.answer import answer
from graphs.viewer.components import ComponentTable
from graphs.viewer.figures import sweep_drawing, task_drawings
from graphs.viewer.summary import summarise
from graphs.wording.labels import caption
from graphs.wording.sweeps import edit_in_words

_MOST_EDGES = 400_000
_EDGE_BYTES = 50
_LARGE_SCORE = 1e3  # beyond it, float32 would lose the gaps between scores


def packed(values: ArrayLike, dtype: str) -> dict[str, Any]:
    """All first bytes, then all second bytes and so on, which compresses better; then deflate and base64."""
    array = np.ascontiguousarray(values, dtype=f"<{dtype}")
    planes = array.reshape(-1, 1).view(np.uint8).T
    deflate = zlib.compressobj(strategy=zlib.Z_FILTERED)
    # Each plane ends a block, and so gets a Huffman code of its own.
    blocks = [deflate.compress(plane.tobytes()) + deflate.flush(zlib.Z_BLOCK) for plane in planes]
    text = base64.b64encode(b"".join(blocks) + deflate.flush()).decode()
    return {"dtype": dtype, "shape": array.shape, "packed": text}


def five_digits(values: ArrayLike) -> Floats:
    """Rounds away a float32's last byte, but not where that could change one of the digits that are shown.

    Those are the first three, or all before the point.
    """
    exact = np.asarray(values, dtype=np.float32)
    rounded = ((exact.view(np.uint32) + 0x80) & 0xFFFFFF00).view(np.float32)
    size = np.abs(exact.astype(np.float64)).clip(min=1e-45)
    half_digit = 10 ** np.minimum(0, np.floor(np.log10(size)) - 2) / 2
    to_boundary = np.abs(size - half_digit * np.rint(size / half_digit))
    return np.where(to_boundary > 2 * np.abs(rounded - exact), rounded, exact)


def matrix_document(matrix: TermMatrix, components: ComponentTable) -> dict[str, Any]:
    dtype = "f8" if np.abs(matrix.values).max() > _LARGE_SCORE else "f4"
    gradients = matrix.score_row * 0 if matrix.gradient_row is None else matrix.gradient_row
    others = log_weight_of_others(matrix.softmax_row, matrix.soft_cap, [matrix.key])
    rows = matrix.score_row, matrix.attention_row, matrix.value_norms, gradients
    return {
        **{
            name: getattr(matrix, name)
            for name in ("head", "query", "key", "soft_cap", "versus", "held_by", "twin_attention")
        },
        "queries": components.rows(matrix.queries),
        "keys": components.rows(matrix.keys),
        "others": others if np.isfinite(others) else None,
        "total": next(total for total in (matrix.change, matrix.gap, matrix.score) if total is not None),
        "values": packed(matrix.values, dtype),
        "rows": packed(rows, dtype),
    }


def features_document(table: FeatureTable, spellings: dict[int, bytes]) -> dict[str, Any]:
    """An example's activations are in 255ths of its largest."""
    if not len(table.layer):
        return {"names": [], "spellings": {}}
    peaks = np.abs(table.example_activations).max(-1, initial=0)
    shades = np.ceil(255 * np.abs(table.example_activations) / np.maximum(peaks, 1e-30)[..., None]).clip(
        0, 255
    )
    whole = (
        "driving_tokens",
        "related_tokens",
        "on_tokens",
        "destination_tokens",
        "after_tokens",
        "promoted_tokens",
        "suppressed_tokens",
        "example_tokens",
        "example_peak",
    )
    real = (
        "density",
        "driving_scores",
        "related_values",
        "on_shares",
        "destination_shares",
        "head_shares",
        "after_shares",
        "promoted_logits",
        "suppressed_logits",
        "example_quantile",
    )
    return {
        "names": list(map(table.name, range(len(table.index)))),
        "spellings": {token: readable(spellings[token]) for token in table.tokens()},
        **{name: packed(getattr(table, name), "i4") for name in whole},
        **{name: packed(five_digits(getattr(table, name)), "f4") for name in real},
        "example_texts": _split_examples(table, spellings),
        "example_focus": packed(table.example_focus, "u1"),
        "example_largest": packed(five_digits(peaks), "f4"),
        "example_shades": packed(shades, "u1"),
    }


def _split_examples(table: FeatureTable, spellings: dict[int, bytes]) -> dict[str, list[str]]:
    """The tokens' texts in the few examples that have part of a character, by row and example."""
    split = [token for token in table.tokens() if is_split(spellings[token])]
    found = {}
    for i, j in np.argwhere(np.isin(table.example_tokens, split).any(-1)).tolist():
        spelled = [spellings.get(token, b"") for token in table.example_tokens[i, j].tolist()]
        found[f"{i} {j}"] = list(map(printable, texts_in_context(spelled)))
    return found


def annotations_document(data: GraphData) -> dict[str, Any]:
    """The graph's pins, labels, notes and supernodes, as the page keeps and downloads them."""
    return {
        "format": "qktrace-annotations",
        "format_version": 1,
        "graph": data.provenance.request,
        **vars(data.annotations),
        "supernodes": {
            name: [str(data.nodes.name(row)) for row in rows] for name, rows in data.supernodes.items()
        },
    }


def _file_of(data: GraphData) -> dict[str, Any]:
    """By these a browser keeps apart its edits to two files of one graph, and to two saves of one file."""
    path = next(reversed(list(data.files)), None)
    version = path.stat().st_mtime if path and path.exists() else 0
    return {"id": hashlib.sha256(bytes(path or Path())).hexdigest()[:16], "version": version}


def _traits(kind: Kind) -> dict[str, Any]:
    """`needsName` is of the kinds whose labels do not say which component they are."""
    return vars(KINDS[kind]) | {
        "isTelling": kind in TELLING,
        "needsName": kind in (*BY_EXAMPLES, *ERRORS, Kind.BIAS),
    }


def _levels(data: GraphData) -> tuple[Ints, list[str]]:
    """Each node's row in the picture, and the rows' names. Heads and MLPs take a row each."""
    n_layers = data.provenance.n_layers
    if not data.provenance.is_by_sublayer:
        return data.nodes.layer, [*(f"L{layer}" for layer in range(n_layers + 1)), "out"]
    sublayers = (f"{letter}{layer}" for layer in range(n_layers) for letter in "AM")
    names = ["emb", *sublayers, "out"]
    is_readout = np.isin(data.nodes.kind, READOUTS)
    return np.where(is_readout, len(names) - 1, data.nodes.depth), names


def _with_readable_tokens(data: GraphData, facts: Info) -> Info:
    """A next token may be part of a character, which the prompt may have begun."""

    def after(token_ids: list[int], found: list[Prediction]) -> list[Prediction]:
        before = [data.spellings[token] for token in token_ids[: data.provenance.position + 1][-3:]]
        return [replace(one, token=readable(data.spellings[one.token_id], before)) for one in found]

    return replace(
        facts,
        predictions=after(data.token_ids, facts.predictions),
        targets=after(data.token_ids, facts.targets),
        twin_predictions=after(data.provenance.counterfactual, facts.twin_predictions),
    )


def sweep_document(sweep: Sweep) -> dict[str, Any]:
    return asdict(sweep) | {
        "drawing": sweep_drawing(sweep),
        "in_words": list(map(edit_in_words, sweep.edits)),
    }


def graph_document(data: GraphData) -> dict[str, Any]:
    nodes = data.nodes
    edges = data.edges
    if len(edges) > _MOST_EDGES:
        raise ValueError(
            f"a page with {len(edges):,} edges would take about {len(edges) * _EDGE_BYTES / 1e6:,.0f} MB: "
            f"prune the graph to {_MOST_EDGES:,} or fewer (qktrace prune --max-edges)"
        )
    facts = info(data, NodeList(data, Lookup(data)))
    explanation = explain(data, StoredTerms(data), facts.scores)
    components = ComponentTable(data)
    of_nodes = list(map(data.component, range(len(nodes))))
    matrices = [
        matrix_document(matrix, components) | {"basis": basis, "of": whose}
        for (basis, whose), table in data.stored_matrices.items()
        for matrix in table.values()
    ]
    level, level_names = _levels(data)
    prompts = data.token_ids, data.provenance.counterfactual
    numbers: tuple[str, ...] = (
        "block",
        "position",
        "index",
        "key",
        "activation",
        "twin_activation",
        "effect",
    )
    numbers += ("value", "constant", "dropped")
    return {
        "info": asdict(_with_readable_tokens(data, facts)),
        "basis": data.provenance.basis,
        "bySublayer": data.provenance.is_by_sublayer,
        "kinds": {kind.word: _traits(kind) for kind in Kind},
        "levels": level_names,
        "tokens": list(map(printable, data.tokens)),
        "twinTokens": list(map(printable, data.twin_tokens)),
        "typed": [as_typed([data.spellings[token] for token in ids]) for ids in prompts if ids],
        "explanation": asdict(explanation),
        "answer": data.why and answer(data.why),
        "drawings": data.task and task_drawings(data, data.task),
        "routers": list(map(asdict, data.routers)),
        "mostRivals": RIVALS,
        "summary": asdict(summarise(data, explanation)),
        "nodes": {
            "component": components.rows(of_nodes),
            "caption": [caption(node.facts) for node in of_nodes],
            "wholeCaption": [caption(node.facts, is_whole=True) for node in of_nodes],
            "level": packed(level, "i4"),
            "incoming": packed(all_incoming(nodes, edges), "f4"),
            **{name: packed(getattr(nodes, name), "f4") for name in numbers},
        },
        "edges": {
            **{name: packed(getattr(edges, name), "i4") for name in ("source", "target")},
            **{
                name: packed(five_digits(getattr(edges, name)), "f4")
                for name in ("weight", "residual", "mlp", "heads")
            },
        },
        "components": components.document(),
        "matrices": matrices,
        "features": features_document(data.features, data.spellings),
        "sweeps": list(map(sweep_document, data.sweeps)),
        "task": data.task and asdict(replace(data.task, prompts=[], rows=[], edges=[], edge_ranking=None)),
        "annotations": annotations_document(data),
        "identity": identity(data.provenance),
        "file": _file_of(data),
    }
