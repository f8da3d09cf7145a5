"""Answers of several tokens, and the model's own answer, against Hugging Face's model."""

from statistics import fmean, stdev

import pytest
import tiny
import torch
from oracle import stock_model
from patching import Patcher, rows
from wired import Wired

import graphs
from attribution import Edit

pytestmark = [
    pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning"),
    pytest.mark.filterwarnings("ignore:a graph follows one answer"),
]

IDS = tiny.encode(tiny.PROMPT)
TWIN = [*IDS[:1], IDS[4], *IDS[2:]]
ANSWERS = [
    (" cat saw a", " dog and"),
    (" dog", " cat saw"),
    (" a cat", " a dog and the"),
    (" the cat", " saw"),
]
ROWS = [
    {name: [*row[name], IDS[1]] for name in ("token_ids", "counterfactual")}  # a word, which a space follows
    | {"target": target, "against": against}
    for row, (target, against) in zip(rows(8), ANSWERS * 2, strict=True)
]


def log_probability(logits, answer, cap=None):
    """`logits` are of a prompt with the answer's tokens fed but the last."""
    read = logits[-len(answer) :]
    read = read if cap is None else (read / cap).tanh() * cap
    return read.log_softmax(-1)[range(len(answer)), answer].sum()


def metric(wired, row, side="token_ids", run=None):
    cap = getattr(wired.model.config, "final_logit_softcapping", None)
    found = []
    for answer in map(tiny.encode, (row["target"], row["against"])):
        ids, twin = (row[name] + answer[:-1] for name in (side, "counterfactual"))
        found.append(float(log_probability(run(ids, twin) if run else wired.run(ids)[0], answer, cap)))
    return found[0] - found[1]


def with_twins_head(wired, layer, head):
    def run(ids, twin):
        donor = wired.run(twin)[1][f"L{layer}:z"]
        is_head = (torch.arange(tiny.N_HEADS) == head)[:, None]
        return wired.run(
            ids, write=lambda name, z, _: donor.where(is_head, z) if name == f"L{layer}:z" else z
        )[0]

    return run


def test_patch_and_task_sum_both_answers_log_probabilities(family):
    wired = Wired(family.model)
    task = family.writer.task(ROWS, leading=1, sizes=[0, 12], keep="1.1->logits,embeddings->1.1")
    own = [metric(wired, row) for row in ROWS]
    assert [row.prompt for row in task.prompts] == pytest.approx(own, abs=1e-4)
    assert [row.twin for row in task.prompts] == pytest.approx(
        [metric(wired, r, "counterfactual") for r in ROWS], abs=1e-4
    )
    assert [row.right for row in task.prompts] == [value > 0 for value in own]
    first = task.heads[0]
    falls = [
        value - metric(wired, row, run=with_twins_head(wired, first.layer, first.number))
        for value, row in zip(own, ROWS, strict=True)
    ]
    assert [row.effect for row in family.writer.patch(ROWS, first.head).prompts] == pytest.approx(
        falls, abs=1e-4
    )
    chosen = [fall for fall, row in zip(falls, task.prompts, strict=True) if not row.held_out]
    assert (first.patched, first.patched_standard_error) == pytest.approx(
        (fmean(chosen), stdev(chosen) / 2), abs=1e-4
    )
    assert task.accounts[0].unrouted == pytest.approx(0, abs=1e-4) and task.faithfulness[
        -1
    ].value == pytest.approx(1)
    assert task.embedding_effect == pytest.approx(task.change, abs=0.3)
    edges = {"1.1->logits", *(f"embeddings->1.1<{side}>" for side in "qkv")}
    held_out = [(row, found) for row, found in zip(ROWS, task.prompts, strict=True) if found.held_out]
    kept = fmean(
        metric(wired, row, run=lambda *pair: wired.keeping(*pair, edges)) - found.twin
        for row, found in held_out
    )
    assert task.kept == pytest.approx(
        kept / fmean(found.prompt - found.twin for _, found in held_out), rel=1e-2, abs=1e-3
    )


def test_with_dictionaries_with_no_twins_and_with_edges(gpt2, monkeypatch):
    monkeypatch.setattr("attribution.analysis.tasks.edge_search._BUDGETS", [0.1, 0.3])
    task = gpt2.tracer.task(ROWS, leading=1, edges=True)
    assert task.feature_faithfulness and task.edge_faithfulness[-1].value == pytest.approx(1)
    assert {"last+1", "last+3"} < {place.name for place in task.places}
    into_logits = sum(edge.effect for edge in task.circuit(10**6) if edge.source == "embeddings")
    assert into_logits == pytest.approx(gpt2.writer.task(ROWS, leading=0, steps=5).embedding_effect, abs=1e-4)
    alone = [{name: row[name] for name in ("token_ids", "target", "against")} for row in ROWS]
    assert gpt2.writer.task(alone, leading=1).faithfulness[-1].value == pytest.approx(1)


def test_a_graph_explains_the_summed_log_probability(each):
    answer = tiny.encode(" saw a dog")
    graph = each.tracer.trace(IDS, target=" saw a dog", max_nodes=40)
    logits = stock_model(each.model, "eager")(torch.tensor([[0, *IDS, *answer[:-1]]])).logits[0]
    assert graph.token_ids == [0, *IDS, *answer[:-1]] and [node.position for node in graph.outputs] == [
        8,
        9,
        10,
    ]
    assert sum(node.value for node in graph.outputs) == pytest.approx(
        float(log_probability(logits, answer)), abs=1e-4
    )
    assert each.tracer.verify(graph, ablations=0).passed


def test_such_a_graph_has_a_twin_is_saved_and_is_steered(gpt2, tmp_path):
    wired = Wired(gpt2.model)
    row = {"token_ids": IDS, "counterfactual": TWIN, "target": " saw a dog", "against": " saw the"}
    gpt2.writer.run(IDS).trace(
        counterfactual=TWIN, target=row["target"], against=" saw the cat", max_nodes=40
    ).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    assert 'less that of " saw the",' in graph.provenance.warnings[0]
    assert graph.provenance.explained == pytest.approx(
        [metric(wired, row), metric(wired, row, "counterfactual")]
    )
    assert gpt2.writer.verify(graph, ablations=3).passed and gpt2.writer.expand(graph, "L2:mlp@9").nodes()
    [run] = gpt2.writer.steer(graph, Edit("1.1", "twin"), side="residual", scales=[0], controls=0).runs
    assert run.value == pytest.approx(metric(wired, row, run=with_twins_head(wired, 1, 1)))
    assert graph.export(tmp_path / "g.html") and gpt2.writer.with_why(graph, gpt2.writer.why(graph)).explain()


def test_why_patches_heads_for_the_whole_answer_and_leaves_its_tokens_alone(gpt2):
    found = gpt2.writer.why(IDS, target=" saw a dog")
    answer = tiny.encode(" saw a dog")
    wired = Wired(gpt2.model)
    assert found.heads and all(twin.token_ids[-2:] == answer[:-1] for twin in found.twins)
    assert max(tried.position for tried in found.substitutions) <= 8
    ids = found.token_ids[1:]
    run = with_twins_head(wired, *map(int, found.heads[0].head.split(".")))
    patched = fmean(float(log_probability(run(ids, twin.token_ids[1:]), answer)) for twin in found.twins)
    assert found.heads[0].patched == pytest.approx(
        float(log_probability(wired.run(ids)[0], answer)) - patched
    )


def test_why_explains_the_generated_token_that_a_twin_lowers_most(family):
    model = Patcher(family.model).model
    answer = []
    for _ in range(3):
        answer.append(int(model(torch.tensor([[0, *IDS, *answer]])).logits[0, -1].argmax()))
    found = family.writer.why(IDS, generate=3, counterfactual=TWIN)
    own, twins = (
        stock_model(family.model, "eager")(torch.tensor([[0, *ids, *answer]]))
        .logits[0, 8:11]
        .log_softmax(-1)[range(3), answer]
        for ids in (IDS, TWIN)
    )
    number = int((own - twins).clamp(min=0).argmax())
    assert (found.token_ids, found.prediction.token_id) == ([0, *IDS, *answer[:number]], answer[number])
    assert len(found.answer) == 3 and "is what the model writes" in str(found)
    assert family.writer.why(IDS, generate=3, position=10, top=1).prediction.token_id == answer[2]


def test_the_command_saves_the_generated_tokens_graph(qktrace):
    found = qktrace(f"why '{tiny.PROMPT}' --model model --generate 4 --out own.h5 --json")
    assert graphs.load("own.h5").why.answer == found["answer"] and len(found["answer"]) == 4
    assert "the log-probability of" in qktrace(
        f"trace '{tiny.PROMPT}' --model model --target ' saw a' --out a.h5"
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"target": " saw a", "metric": "logit"}, "has no logit"),
        ({"target": " saw a", "against": " saw"}, "starts the other"),
        ({"target": " saw a", "against": [5, 6]}, "one text on each side"),
        ({"target": " saw a" * 30}, "takes at most 48"),
        ({"generate": 60}, "has room for 40"),
        ({"generate": 2, "target": 5}, "the generated answer is the target"),
        ({"generate": 2, "position": 3}, "is within the prompt"),
    ],
)
def test_what_has_no_meaning_is_refused(gpt2, asked, message):
    with pytest.raises(ValueError, match=message):
        gpt2.writer.why(IDS, **asked)
