"""`verify` measures what hooks on the Hugging Face model measure, and fails a graph that is wrong."""

import h5py
import numpy as np
import pytest
import tiny
from oracle import layer_of, position_of
from scipy.stats import spearmanr

import graphs
from attribution import AttentionScore, Tracer

NODES, EDGES = "nodes are as traced again", "edges are as traced again"


@pytest.mark.parametrize("is_score", [False, True])
def test_ablations_are_those_of_the_real_model(each, is_score):
    graph = each.tracer.trace(
        tiny.PROMPT, target=AttentionScore("2.1", 8, 4) if is_score else 5, max_nodes=40
    )
    result, oracle = each.tracer.verify(graph, ablations=12), each.oracle

    def total(seen):
        return float(seen.scores[2][1, 8, 4] if is_score else seen.uncapped[-1, 5] - seen.uncapped[-1].mean())

    assert result.passed and all(check.count and check.worst < 1e-5 for check in result.sums)
    assert 12 <= len(result.ablations) <= 24
    for row in result.ablations:
        without = oracle.run({layer_of(row.node): (-oracle.placed(row.node)).add})
        assert row.measured == pytest.approx(total(oracle.clean) - total(without), abs=1e-9)
        assert row.measured != 0


def test_the_correlations_are_of_the_listed_ablations(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, max_nodes=40)
    result = gpt2.tracer.verify(graph, ablations=1000)
    features = [row for row in result.ablations if ":f" in row.node]
    assert {row.node for row in features} == {n.name for n in gpt2.graph.nodes() if n.kind == "feature"}
    for over, rows in (
        ("random features", features),
        ("kept nodes", [r for r in result.ablations if r.kept]),
    ):
        (found,) = (row for row in result.nodes if (row.predictor, row.over) == ("effect", over))
        x, y = np.array([(row.effect, row.measured) for row in rows]).T
        expected = len(rows), spearmanr(abs(x), abs(y))[0], spearmanr(x, y)[0], x @ y / (x @ x)
        assert (found.count, found.spearman_of_sizes, found.spearman, found.slope) == pytest.approx(expected)


def test_edges_of_both_readings_are_compared_with_one_real_block(gpt2):
    graph, oracle = gpt2.tracer.trace(tiny.PROMPT, target=5, max_nodes=30), gpt2.oracle
    found = {(row.predictor, row.over): row for row in gpt2.tracer.verify(graph, ablations=1000).edges}
    for reading in ("decoder", "encoder"):
        own, trials = gpt2.tracer.trace(tiny.PROMPT, target=5, max_nodes=30, reading=reading), []
        for edge in own.edges():
            target = own.node(edge.target)
            if target.kind != "feature" or own.node(edge.source).kind in ("bias", "sink"):
                continue
            index, vector = int(edge.target[4:-2]), oracle.components[edge.target]
            without = oracle.run({target.layer - 1: (-oracle.placed(edge.source)).add})
            before, after = (
                p.stream[target.layer][position_of(edge.target)] for p in (oracle.clean, without)
            )
            row = (
                vector
                if reading == "decoder"
                else oracle.centre(oracle.dictionaries.encoder_row(target.layer, index))
            )
            unit = float(vector @ vector) if reading == "decoder" else target.activation
            activation = float(oracle.dictionaries.activations(target.layer, after)[index])
            trials.append(
                (edge.weight / unit, float(row @ (before - after)) / unit, 1 - activation / target.activation)
            )
        predicted, *measured = np.array(trials).T
        for over, falls in zip(("value", "activation"), measured, strict=True):
            row = found[reading, over]
            assert (row.count, row.pearson) == pytest.approx(
                (len(trials), np.corrcoef(predicted, falls)[0, 1])
            )


@pytest.mark.parametrize(
    ("column", "failing"),
    [
        ("edges/weight", {"edges add up to their target", "parts add up to their edge", EDGES}),
        ("edges/heads", {"parts add up to their edge", EDGES}),
        ("edges/heads_direct", {EDGES}),
        *((f"nodes/{column}", {NODES}) for column in ("effect", "frozen_effect", "value", "activation")),
        ("nodes/constant", {"edges add up to their target"}),
        ("qk/values/data", {"QK terms add up to the score", "QK terms give the attention"}),
        ("predictions/probability", {"predictions"}),
    ],
)
def test_a_graph_with_wrong_numbers_fails(gpt2, tmp_path, column, failing):
    gpt2.graph.save(tmp_path / "g.h5")
    with h5py.File(tmp_path / "g.h5", "r+") as file:
        file[column][...] = 1.5 * file[column][...]
    result = gpt2.tracer.verify(graphs.load(tmp_path / "g.h5"), ablations=0)
    assert not result.passed
    assert {check.name for check in result.sums if not check.passed} == failing


@pytest.mark.parametrize(
    "fault", ["NaN", "zero", "sources shuffled", "heads reversed", "a small target negated"]
)
def test_faults_that_sums_could_hide_fail(gpt2, tmp_path, monkeypatch, fault):
    likeliest = gpt2.graph.predictions[0].token_id
    rarest = int(gpt2.oracle.clean.logits.argmin())
    gpt2.tracer.trace(tiny.PROMPT, target=[likeliest, rarest], max_nodes=60).save(tmp_path / "g.h5")
    with h5py.File(tmp_path / "g.h5", "r+") as file:
        edges, target = file["edges"], file["edges/target"][...]
        parts = [edges[name] for name in ("weight", "residual", "mlp", "heads", "heads_direct")]
        if fault in ("NaN", "zero"):
            for column in [*parts, *(file["nodes"][name] for name in ("constant", "dropped", "dropped_abs"))]:
                column[...] = np.nan if fault == "NaN" else 0
        elif fault == "sources shuffled":
            source = edges["source"][...]
            source[target == 0] = source[target == 0][::-1]
            edges["source"][...] = source
        elif fault == "heads reversed":
            edges["heads"][...] = edges["heads"][...][:, ::-1]
        else:
            for column in parts[:2]:
                column[...] = np.where(target == 1, -1, 1) * column[...]
    if fault == "NaN":  # which a file is refused for
        monkeypatch.setattr("graphs.io.hdf5.checked", lambda data: data)
    result = gpt2.tracer.verify(graphs.load(tmp_path / "g.h5"), ablations=0)
    failed = {check.name for check in result.sums if not check.passed}
    assert EDGES in failed
    assert ("edges add up to their target" in failed) == (not fault.endswith(("shuffled", "reversed")))


@pytest.mark.filterwarnings("ignore:.*other attention windows")
def test_a_model_that_the_engine_misreads_only_on_long_prompts_fails(setups, monkeypatch):
    setup, model = setups("qwen2"), tiny.model("qwen2")
    model.config.sliding_window = 20  # the check on loading is shorter than this
    monkeypatch.setattr("attribution.models.families.llama._SLIDING", "a kind that no block has")
    tracer = Tracer.load(
        setup.dictionaries, model=model, tokenizer=tiny.tokenizer(), allow_other_weights=True
    )
    assert tracer.verify(tracer.trace(tiny.PROMPT), ablations=0).passed
    assert not tracer.verify(tracer.trace(" ".join([tiny.PROMPT] * 4)), ablations=0).passed
