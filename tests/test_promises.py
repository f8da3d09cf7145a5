"""What users were promised: the public names stay, and files of format version 1 open whole.

The files in format_1 were saved by the first release. They are never saved again.
"""

import json
from pathlib import Path

import pytest
import tiny

import attribution
import dictionaries
import graphs
from graphs.viewer.server import make_app

SAVED = Path(__file__).with_name("format_1")
PUBLIC = {
    attribution: """Ablation Agreement AttentionOnlyConfig AttentionScore Bigram Check Circuits Composition
        Demo Direction DistanceProfile Edit FactoredMatrix Features HeadProfile HeadScores LayerEdges
        LogitPaths OrderLosses Partners Run ScorePaths SkipTrigrams TracedPrompt Tracer Verification adapt
        demo plot_composition plot_eigenvalues train""",
    graphs: """Annotations Comparison Competition Component Dropped Edge Example Explanation Factors Feature
        Graph HeadClusters HeadEffect HeadLoading Info LayerShare Node NodePath NotStoredError Prediction
        Provenance Scores Supernode Sweep Term TermMatrix TokenValue load plot_loadings plot_sweep
        plot_terms""",
    dictionaries: "Dictionaries Evaluation FusedSAETrainer LayerEvaluation Manifest SparseTopKTrainingSAE",
}
ROUTES = """GET / PATCH /api/graphs/{number}/annotations POST /api/graphs POST /api/graphs/{number}/terms
    POST /api/graphs/{number}/expansions POST /api/graphs/{number}/sweeps"""


def test_the_public_names_and_routes():
    assert {package: package.__all__ for package in PUBLIC} == {
        own: names.split() for own, names in PUBLIC.items()
    }
    assert [
        word for route in make_app(None, None, "").routes for word in (*route.methods, route.path)
    ] == ROUTES.split()


def assert_within(saved, now):
    """A later release may add to a record, but not change what it had."""
    if isinstance(saved, dict):
        for name, value in saved.items():
            assert_within(value, now[name] if isinstance(now, dict) else getattr(now, name))
    elif isinstance(saved, list):
        for pair in zip(saved, now, strict=True):
            assert_within(*pair)
    else:
        assert now == (pytest.approx(saved, rel=1e-5, abs=1e-7) if isinstance(saved, float) else saved)


def test_a_graph_of_format_1_opens_whole():
    graph = graphs.load(SAVED / "graph.h5")
    now = {name: getattr(graph, name)() for name in ("info", "supernodes", "explain")}
    now |= {name: getattr(graph, name)(top=3) for name in ("nodes", "edges", "heads")}
    now |= {
        "sweeps": graph.sweeps,
        "annotations": graph.annotations,
        "terms": graph.qk(*graph.stored_qk()[0]).terms(3),
    }
    now["feature"] = graph.feature(next(node.name for node in graph.nodes() if node.kind == "feature"))
    assert_within(json.loads((SAVED / "graph.json").read_text()), now)


@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
def test_dictionaries_of_format_1_open_whole_and_still_know_their_model(kind):
    tracer = attribution.Tracer.load(SAVED / kind, model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    recorded = [layer.variance_explained for layer in tracer.dictionaries.manifest.quality]
    assert [layer.variance_explained for layer in tracer.evaluate().layers] == pytest.approx(
        recorded, abs=1e-3
    )
    assert tracer.features.get("L1:f0").label == "a label" and tracer.features.search("")[0].examples
    if kind == "sae":
        assert tracer.verify(graphs.load(SAVED / "graph.h5"), ablations=0).passed
