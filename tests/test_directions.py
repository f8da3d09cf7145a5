"""A user's own directions as components, a head's own subspace, and a run's tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from oracle import stock_model
from patching import rows
from wired import Wired

import graphs
from attribution import AttentionScore, Direction, Edit

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

IDS = tiny.encode(tiny.PROMPT)
TWIN = [*IDS[:1], IDS[4], *IDS[2:]]
VECTORS = torch.randn(3, tiny.D_MODEL, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
VECTORS -= VECTORS.mean(1, keepdim=True)
PROJECTION = torch.linalg.pinv(VECTORS) @ VECTORS
UNIT = VECTORS[0] / VECTORS[0].norm()


def test_a_runs_tensors_are_the_models(family):
    run = family.writer.run(IDS)
    _, seen = Wired(family.model).run(IDS)
    stock = stock_model(family.model, "eager")(torch.tensor([[0, *IDS]]), output_attentions=True)

    def assert_close(found, expected):
        torch.testing.assert_close(found.cpu(), expected, atol=2e-5, rtol=1e-4)

    names = {"residual": "stream", "z": "z", "attention_output": "attention", "mlp_output": "mlp"}
    names |= {} if family.family == "attention-only" else {"neurons": "neurons"}
    for name, theirs in names.items():
        layers = range(tiny.N_LAYERS + (name == "residual"))
        assert_close(run.tensor(name), torch.stack([seen[f"L{layer}:{theirs}"] for layer in layers]))
    assert_close(run.tensor("pattern"), torch.cat(stock.attentions))
    assert_close(run.tensor("logits"), stock.logits[0])
    query, key, value, scores, pattern = (
        run.tensor(name, 1) for name in ("query", "key", "value", "scores", "pattern")
    )
    assert_close(torch.einsum("hqk,khd->qhd", pattern, value), seen["L1:z"])
    products = torch.einsum("qhd,khd->hqk", query, key)[scores.isfinite()]
    assert (scores[scores.isfinite()] / products).std() < 1e-9
    writes = Wired(family.model).head_writes(1, seen["L1:z"]).transpose(0, 1)
    assert_close(run.tensor("head_output", 1).diff(dim=1), writes.diff(dim=1))
    run.tensor("residual", 1).zero_()
    assert run.tensor("residual", 1).any()
    for given, message in ((["resid"], "choose one of residual"), (["z", 3], "blocks 0-2")):
        with pytest.raises(ValueError, match=message):
            run.tensor(*given)


def test_a_directions_terms_add_up_and_are_what_steering_removes(family):
    tracer = family.writer
    graph = tracer.trace(IDS, target=AttentionScore("2.1", 8, 5), max_nodes=10)
    direction = Direction(VECTORS, 1)
    matrix = tracer.qk(graph, "2.1", 8, 5, basis=direction)
    assert [c.name for c in matrix.queries] == ["L1:d0@8", "L1:d1@8", "L1:d2@8", "L2:d_rest@8", "L2:bias@8"]
    assert matrix.values.sum() == pytest.approx(matrix.score)
    assert matrix.queries[0].activation == pytest.approx(
        float(tracer.run(IDS).tensor("residual", 1)[8].cpu() @ UNIT)
    )
    mixed = tracer.qk(graph, "2.1", 8, 5, basis=(Direction(VECTORS[0], 1), "writes"), versus="rest")
    assert mixed.values.sum() == pytest.approx(mixed.gap)
    edit = Edit(Direction(VECTORS[0], 1), at=8)
    [run] = tracer.steer(graph, edit, side="query", heads="2.1", scales=[0], controls=1).runs
    [term] = [term for term in mixed.terms(marginal="query") if term.query.name == "L1:d0@8"]
    assert next(a.after for a in run.attention if (a.query, a.key) == (8, 5)) == pytest.approx(
        term.attention_without
    )


def test_steering_a_subspace_in_the_stream_is_what_hooks_do(family):
    wired = Wired(family.model)
    graph = family.writer.trace(IDS, counterfactual=TWIN, target=5, against=6, max_nodes=10)
    twin = wired.run(TWIN)[1]["L1:stream"]
    later = (torch.arange(len(twin)) >= 3)[:, None]
    edits = [
        (Direction(VECTORS, 1), lambda x: x - x @ PROJECTION * (torch.arange(len(x)) > 0)[:, None]),
        (Edit(Direction(VECTORS, 1), "twin", at="3:"), lambda x: x + (twin - x) @ PROJECTION * later),
        (Edit(Direction(VECTORS[0], 1), "add", 2.0, at="3:"), lambda x: x + 2 * UNIT * later),
        (
            Edit(Direction(VECTORS[0], 1), "set", -1.0, at="3:"),
            lambda x: x - (1 + x @ UNIT)[:, None] * UNIT * later,
        ),
    ]
    for edit, change in edits:
        logits, _ = wired.run(
            IDS, write=lambda name, x, _, change=change: change(x) if name == "L1:stream" else x
        )
        [run] = family.writer.steer(graph, edit, side="residual", scales=[0], controls=2).runs
        assert run.logit == pytest.approx(float(logits[-1, 5] - logits[-1, 6]), abs=3e-5)
    difference = family.writer.qk(graph, "2.1", 8, 5, basis=Direction(VECTORS, 1))
    assert difference.values.sum() == pytest.approx(difference.change)


def test_a_direction_has_the_partners_of_the_feature_that_it_is(gpt2):
    decoder = gpt2.oracle.dictionaries.saes[1].W_dec.detach()
    centred = decoder - decoder.mean(1, keepdim=True)
    expected = gpt2.tracer.partners("1.2", "L1:f3")
    found = gpt2.tracer.partners("1.2", Direction(decoder[3], 1))
    assert [p.feature for p in found.sought] == [p.feature for p in expected.sought]
    best = int(found.sought[0].feature.rpartition("f")[2])
    [among] = gpt2.writer.partners("1.2", Direction(decoder[3], 1), among=Direction(decoder[best], 1)).sought
    assert among.value == pytest.approx(found.sought[0].value / float(centred[best].norm()))
    assert "the embedding of" in gpt2.writer.partners("1.2", Direction(VECTORS, 0)).sought[0].label


def test_a_heads_subspace_holds_what_its_terms_give_and_swaps_as_hooks_do(family):
    tracer = family.writer
    given = [row | {"roles": {"right": -3, "wrong": -5}} for row in rows(6)]
    found = tracer.subspace(given, "2.1", key="right", versus="wrong", rank=2)
    task = tracer.task(given, leading=0, sizes=[0])
    held_out = [given[row.line - 1] for row in task.prompts if row.held_out]
    basis = found.query_directions, found.key_directions
    matrices = [tracer.run(row["token_ids"]).qk("2.1", -1, -3, versus=-5, basis=basis) for row in held_out]
    assert found.lead.value == pytest.approx(lead := np.mean([matrix.gap for matrix in matrices]))
    for row in found.ranks:
        assert row.share.value == pytest.approx(
            np.mean([m.values[: row.rank, : row.rank].sum() for m in matrices]) / lead
        )
    assert found.attention.value == pytest.approx(np.mean([matrix.attention for matrix in matrices]))

    wired = Wired(family.model)
    units = torch.from_numpy(found.query_directions.vector)
    attention = []
    for row in held_out:
        twin = wired.run(row["counterfactual"])[1]["L2:stream"]
        patterns = []
        with wired.attentions[2].register_forward_hook(
            lambda _, given, out, own=patterns: own.append(out[1])
        ):
            wired.run(
                row["token_ids"],
                lambda r, x, _, t=twin: x + (t - x) @ units.T @ units if r == "2.1<q>" else x,
            )
        attention.append(float(patterns[2][0, 1, -1, -3]))  # after the model's own call, and head 0's
    assert found.ranks[1].query_swapped.value == pytest.approx(np.mean(attention), abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, g: t.qk(g, "1.1", 8, 5, basis=Direction(VECTORS, 2)), "comes before it"),
        (lambda t, g: t.qk(g, "1.1", 8, 5, basis=VECTORS), "give a name, or Direction"),
        (lambda t, g: t.qk(g, "1.1", 8, 5, basis=Direction(np.ones((2, 7)), 1)), "give 32 numbers"),
        (
            lambda t, g: t.steer(g, Edit(Direction(VECTORS, 1), "set", 1), side="residual"),
            "no one activation",
        ),
        (lambda t, g: t.steer(g, Direction(VECTORS, 2), side="key", heads="1.1"), "none of them was chosen"),
        (lambda t, g: t.steer(g, "L1:d0@3", side="residual"), "give its vector"),
        (lambda t, g: t.trace(IDS, target=Direction(VECTORS, 1)), "has 3 rows"),
        (lambda t, g: t.partners("0.1", Direction(VECTORS, 1)), "does not read layer 1"),
        (lambda t, g: t.subspace(rows(4), "1.1", key=3, rank=9), "reads 8 dimensions"),
        (lambda t, g: t.subspace(rows(4), "1.1", query=3, key=5), "sees positions 0-3"),
        (lambda t, g: t.subspace(rows(4), "1.1"), 'no place "target"'),
    ],
)
def test_what_does_not_fit_is_refused(gpt2, call, message):
    with pytest.raises(ValueError, match=message):
        call(gpt2.writer, gpt2.writer.trace(IDS, target=5, max_nodes=10))


def test_the_commands(qktrace):
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(6)))
    subspace = "patch t.jsonl --model model --subspace 2.1 --key -3 --rank 2"
    assert "share of the lead" in qktrace(f"{subspace} --out own.npy")
    assert qktrace(f"{subspace} --json")["key_directions"]["vector"] == np.load("own-key.npy").tolist()
    qk = "qk g.h5 --head 2.1 --query 8 --key 5 --direction own-query.npy --layer 2"
    assert "your direction 1" in qktrace(f"{qk} --key-direction own-key.npy --versus rest --plot terms.png")
    assert all(":d" not in term["key"] for term in qktrace(f"{qk} --basis direction,writes --json")["terms"])
    steer = "steer g.h5 --side query --heads 2.1 --controls 1 --direction own-query.npy --layer 2"
    assert "L2:d0@8" in qktrace(f"{steer} --node direction@8 --out g.h5")
    assert graphs.load("g.h5").sweeps[0].edits[0].kind == "projection"
    assert "no edit names" in qktrace(f"{steer} --node 1.1", code=2)
    among = qktrace(
        "partners --model model --head 2.1 --direction own-query.npy --layer 2 --among own-key.npy --json"
    )
    assert {partner["feature"] for partner in among["sought"]} == {"L2:d0", "L2:d1"}
    np.save("probe.npy", VECTORS[0].numpy())
    qktrace(
        f"trace '{tiny.PROMPT}' --model model --direction probe.npy --layer 2 --max-nodes 20 --out probe.h5"
    )
    clean, removed = qktrace("steer probe.h5 --node direction@-1 --side residual --scale 1,0 --json")["runs"]
    assert abs(removed["value"]) < 1e-4 < abs(clean["value"])
