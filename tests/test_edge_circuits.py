"""A task's circuits of edges, and what can be asked of any edge or head, against Hugging Face's modules."""

import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
import torch
from patching import HEADS, Patcher, halves, interrupt, logit_difference, rows, write_rows
from wired import Wired

import attribution
import graphs
from attribution.analysis.tasks import edge_search
from attribution.analysis.tasks.edge_search import EdgeSearch
from attribution.interventions.edge_runs import EdgeRun, edge_mask

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

ROWS = [row | {"roles": {"name": 3}} for row in rows(4)]
QUICK = {"leading": 0, "sizes": [0, 4]}


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(edge_search, "_BUDGETS", np.geomspace(0.02, 0.5, 6))


def faithfulness(wired, given, logits_of):
    def metric(row, logits):
        return float(logit_difference(row)(logits[-1]))

    prompt, twin = (
        fmean(metric(row, wired.run(row[side])[0]) for row in given)
        for side in ("token_ids", "counterfactual")
    )
    return (fmean(metric(row, logits_of(row)) for row in given) - twin) / (prompt - twin)


def effects_by_autograd(wired, row, steps):
    prompt, twin = (wired.run(row[side])[1] for side in ("token_ids", "counterfactual"))
    changes = {name: own - wired.writes(twin)[name] for name, own in wired.writes(prompt).items()}
    found = {}
    for step in range(steps):
        probes = {}

        def read(receiver, stream, seen, probes=probes):
            sources = [source for source in wired.writes(seen) if wired.reads(receiver, source)]
            probes[receiver] = torch.zeros_like(stream, requires_grad=True), sources
            return stream + probes[receiver][0]

        between = prompt["embeddings"].lerp(twin["embeddings"], (step + 0.5) / steps)
        logit_difference(row)(wired.run(row["token_ids"], read, embeddings=between)[0][-1]).backward()
        for receiver, (probe, sources) in probes.items():
            for source in sources:
                name = f"{source}->{receiver}"
                found[name] = found.get(name, 0) + float((probe.grad * changes[source]).sum()) / steps
    return found


def test_effects_and_faithfulness_are_those_of_the_modules(family):
    task = family.writer.task(ROWS, edges=True, steps=2, **QUICK)
    wired = Wired(family.model)
    chosen, held_out = halves(task, ROWS)
    expected = [effects_by_autograd(wired, row, 2) for row in chosen]
    every = task.circuit(10**6)
    assert {edge.name for edge in every} == expected[0].keys()
    for edge in every:
        own = [effects[edge.name] for effects in expected]
        assert (edge.effect, edge.standard_error) == pytest.approx(
            (fmean(own), stdev(own) / 2**0.5), rel=1e-3, abs=3e-5
        )
    by_gradients = sorted(every, key=lambda edge: -abs(edge.effect))
    assert [edge.name for edge in every] != [edge.name for edge in by_gradients]
    point = task.edge_faithfulness[-2]
    for value, ranking in ((point.value, every), (point.unrefined, by_gradients)):
        kept = {edge.name for edge in ranking[: point.edges]}
        by_hooks = faithfulness(
            wired, held_out, lambda r, k=kept: wired.keeping(r["token_ids"], r["counterfactual"], k)
        )
        assert value == pytest.approx(by_hooks, rel=1e-3, abs=1e-4)
    ends = task.edge_faithfulness[0], task.edge_faithfulness[-1]
    assert [(p.edges, p.value, p.random) for p in ends] == [
        pytest.approx(p, abs=1e-6) for p in ((0, 0, 0), (len(every), 1, 1))
    ]


def test_a_masked_runs_gradient_is_the_slope_of_its_value(family):
    passes = family.writer._passes(ROWS[::2])
    wiring, batch = passes.wiring, passes.contrasted(passes.rows.cases)
    mask = edge_mask(wiring, np.arange(0, len(wiring), 2), batch.values)
    with torch.enable_grad():
        run = EdgeRun(wiring, batch, mask)
    slopes = run.gradients(torch.ones_like(run.values)).flatten(1) @ run.changes.flatten(1).T
    step = 1e-6 * torch.randn_like(mask) * torch.from_numpy(wiring.exists).to(mask)
    with torch.no_grad():
        change = EdgeRun(wiring, batch, mask + step).values - EdgeRun(wiring, batch, mask - step).values
    assert float(change.sum() / 2) == pytest.approx(float((slopes * step).sum()), rel=1e-4)


def test_refining_brings_the_circuit_nearer_to_the_model_on_its_own_prompts(gpt2, monkeypatch):
    monkeypatch.setattr(edge_search, "_BUDGETS", np.full(60, 0.2))
    task = gpt2.writer.task(ROWS[:2], edges=True, held_out=0, **QUICK)
    wired = Wired(gpt2.model)
    every = task.circuit(10**6)

    def miss(ranking):
        kept = {edge.name for edge in ranking[: len(every) // 5]}
        runs = [
            wired.keeping(r["token_ids"], r["counterfactual"], kept) - wired.run(r["token_ids"])[0]
            for r in ROWS[:2]
        ]
        return sum(abs(float(logit_difference(row)(run[-1]))) for row, run in zip(ROWS, runs, strict=False))

    assert miss(every) < miss(sorted(every, key=lambda edge: -abs(edge.effect))) / 2


def test_a_negative_seed_draws_too(gpt2):
    task = gpt2.writer.task(ROWS, edges=True, seed=-1, **QUICK)
    assert task.edge_faithfulness and gpt2.writer.subspace(task, "2.1", key="name", rank=1, seed=-1).ranks


def test_a_circuit_to_keep_may_have_places_mlps_or_edges(gpt2):
    wired = Wired(gpt2.model)

    def kept(names):
        task = gpt2.writer.task(ROWS, keep=names, **QUICK)
        return task.kept, halves(task, ROWS)[1]

    def only_those(row):
        donor = wired.run(row["counterfactual"])[1]

        def write(name, value, seen):
            cells = {"L0:z": (slice(None), 1), "L1:z": ([3, -1], 2), "L0:mlp": 3, "L2:mlp": slice(None)}
            found = donor[name].clone() if name.endswith((":z", ":mlp")) else value
            if name in cells:
                found[cells[name]] = value[cells[name]]
            return found

        return wired.run(row["token_ids"], write=write)[0]

    value, held_out = kept("0.1, 1.2@name 1.2@last L0:mlp@name m2")
    assert value == pytest.approx(faithfulness(wired, held_out, only_those))
    edges = {
        "embeddings->0.1<q>",
        "embeddings->0.1<k>",
        "embeddings->0.1<v>",
        "0.1->L1:mlp",
        "L1:mlp->logits",
    }
    value, held_out = kept("input->a0.h1, 0.1 -> L1:mlp m1->logits")
    by_hooks = faithfulness(
        wired, held_out, lambda row: wired.keeping(row["token_ids"], row["counterfactual"], edges)
    )
    assert value == pytest.approx(by_hooks) and abs(value) > 1e-3
    for names, message in {
        "1.0->1.1": "reads the stream before",
        "0.0->L1:mlp<q>": "only a head has",
        "0.0->logits,1.1": "give one kind",
        "0.0->cat": "is not an edge",
        "0.0@verb": "has no place",
        "L1:n3": "cannot be kept",
    }.items():
        with pytest.raises(ValueError, match=message):
            kept(names)


def test_every_effect_has_a_standard_error_and_every_curve_a_random_circuit(gpt2):
    given = rows(8)
    task = gpt2.tracer.task(given, leading=2)
    chosen, _ = halves(task, given)
    patcher = Patcher(gpt2.model)
    first = task.heads[0]
    falls = [
        float(
            logit_difference(r)(
                patcher.of(r["token_ids"])[0]
                - patcher.patched(r["token_ids"], [first.head], patcher.of(r["counterfactual"])[1])
            )
        )
        for r in chosen
    ]
    assert first.patched_standard_error == pytest.approx(stdev(falls) / 2)
    assert first.standard_error == pytest.approx(first.spread / 2)
    routes = [route for account in task.accounts for route in account.routes]
    looks = [look for account in task.accounts for look in account.looks]
    rest = [*task.mlps, *task.features, *task.nodes, *task.edges, *routes, *looks, *routes[0].writers]
    assert all(row.standard_error >= 0 for row in rest)
    for curve in (task.faithfulness, task.feature_faithfulness):
        assert any(abs(point.value - point.random) > 1e-3 and point.random_error for point in curve)
        assert (curve[0].random, curve[-1].random) == pytest.approx((curve[0].value, curve[-1].value))


def test_any_head_gets_the_account_that_it_would_have_as_a_leader(gpt2, tmp_path):
    expected = gpt2.writer.task(ROWS, leading=len(HEADS), sizes=[0]).accounts[-1]
    gpt2.writer.task(ROWS, tmp_path / "t.h5", **QUICK)
    task = graphs.load_task(tmp_path / "t.h5")
    found = gpt2.writer.account(task, expected.head)
    assert found.in_short == expected.in_short and found.patched == pytest.approx(expected.patched)
    with pytest.raises(ValueError, match="kept no prompts"):
        gpt2.writer.account(replace(task, rows=[]), expected.head)


@pytest.mark.parametrize("side", ["query", "key"])
def test_an_edges_terms_are_its_sources_part_of_the_lead(family, side):
    tracer = family.writer
    task = tracer.task(ROWS, **QUICK)
    name = f"0.1->2.2<{side[0]}>"
    edge = tracer.edge(task, name)
    assert edge.patched.value == pytest.approx(tracer.patch(ROWS, "0.1", receiver="2.2", side=side).effect)
    expected = []
    for row in task.rows:
        if {edge.terms.query, edge.terms.key} <= set(row.places):
            query, key = map(row.places.index, (edge.terms.query, edge.terms.key))
            matrix = tracer.run(row.token_ids).qk("2.2", query, key, versus="rest")
            own = [
                term.value
                for term in matrix.terms(marginal=side)
                if getattr(term, side).name.startswith("L0:h1@")
            ]
            expected.append((matrix.gap, sum(own)))
    assert (edge.terms.lead.value, edge.terms.term.value) == pytest.approx(np.mean(expected, 0), abs=1e-6)
    for total in ("term", "change"):
        assert sum(getattr(term, total).value for term in edge.terms.terms) == pytest.approx(
            getattr(edge.terms, total).value
        )
    assert edge.tests.heads[0].head == "2.2" and abs(edge.terms.change.value) > 1e-6
    assert tracer.edge(task, "0.1->2.2<v>").terms is None


def test_a_stopped_refinement_resumes_to_the_same_ranking(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("attribution.analysis.tasks.schedule._WORK_A_SAVE", 0)
    expected = gpt2.writer.task(ROWS, edges=True, **QUICK)
    gpt2.writer.task(ROWS, tmp_path / "t.h5", keep="0.1", **QUICK)
    calls = interrupt(monkeypatch, EdgeSearch, "_add_slopes", 4)
    with pytest.raises(KeyboardInterrupt):
        gpt2.writer.task(ROWS, tmp_path / "t.h5", edges=True, **QUICK)
    older = graphs.load_task(tmp_path / "t.h5")
    for _ in range(2):
        gpt2.writer.task(ROWS, tmp_path / "t.h5", edges=True, **QUICK)
    older.save(tmp_path / "t.h5")
    saved = graphs.load_task(tmp_path / "t.h5")
    assert (saved.edge_ranking, saved.edge_faithfulness) == (
        expected.edge_ranking,
        expected.edge_faithfulness,
    )
    assert len(calls) == 6 + 1 and saved.kept and not list(tmp_path.glob("*.progress"))


def test_edges_that_do_not_fit_the_budget_are_refused_before_any_work(gpt2, monkeypatch):
    monkeypatch.setattr("attribution.analysis.tasks.study.try_prompts", None)
    monkeypatch.setattr("attribution.tracing.memory._TASK_READINGS", 0)
    tracer = attribution.Tracer.load(model=gpt2.model, dtype="float64", memory_gb=0.0012)
    with pytest.raises(ValueError, match="the edges of a prompt"):
        tracer.task(ROWS, edges=True)


def test_offloaded_blocks_give_the_same_edges(gpt2):
    tracer = attribution.Tracer.load(model=gpt2.model, dtype="float64", bos=True)
    tracer._model.transformer.blocks.copied_bytes = 1  # each block is then run again in a backward pass
    found, expected = (own.task(ROWS, edges=True, **QUICK).edge_ranking for own in (tracer, gpt2.writer))
    assert found.scores == pytest.approx(expected.scores, rel=1e-4)


def test_torchrun_processes_share_the_edges_work(gpt2, tmp_path, torchrun, is_thorough, monkeypatch):
    if is_thorough:  # a fresh process takes every step
        monkeypatch.undo()
    write_rows(tmp_path / "t.jsonl", ROWS)
    options = "--out=t.h5", "--edges", "--leading=0", "--dtype=float64", "--bos", "--model", gpt2.model
    done = torchrun("task", str(tmp_path / "t.jsonl"), *options)
    assert done.stdout.count("top edges") == 1, done.stderr
    found = graphs.load_task(tmp_path / "t.h5").edge_ranking
    assert found.scores == pytest.approx(
        gpt2.writer.task(ROWS, edges=True, leading=0).edge_ranking.scores, rel=1e-3
    )


def test_the_commands_list_open_draw_and_export_the_edges(qktrace, gpt2):
    write_rows("t.jsonl", ROWS)
    command = "task t.jsonl --model model --bos --out t.h5 --leading 2"
    qktrace(command)
    assert "--edges" in qktrace("export t.h5 --format mib --out importances.json", code=2)
    assert "patched" in qktrace("edges t.h5 --source 0.1 --target 2.2 --side value --plot mean.pdf")
    found = qktrace(f"{command} --edges --no-refine --json --plot curves.png")
    assert (
        all(point["value"] == point["unrefined"] for point in found["edge_faithfulness"])
        and "rows" not in found
    )
    assert "refined" in qktrace(f"{command} --edges")
    task = graphs.load_task("t.h5")
    assert [edge["name"] for edge in qktrace("edges t.h5 --top 5 --json")] == [
        edge.name for edge in task.circuit(5)
    ]
    assert {(e["receiver"], e["side"]) for e in qktrace("edges t.h5 --head 2.2 --side key --json")} == {
        ("2.2", "key")
    }
    [opened] = qktrace("edges t.h5 --source 0.1 --target 2.2 --side query --json")
    assert opened["ranked"]["rank"] == task.edge("a0.h1->a2.h2<q>").rank and opened["terms"]["terms"]
    assert qktrace("edges t.h5 --source 0.1 --target 2.2").count("Edge 0.1->2.2") == 3
    assert f"Head {task.heads[-1].head}" in qktrace(f"explain t.h5 --head {task.heads[-1].head}")

    qktrace("export t.h5 --format mib --out importances.json")
    mib = json.loads(Path("importances.json").read_text())
    sizes = {"n_layers": tiny.N_LAYERS, "n_heads": tiny.N_HEADS, "d_model": tiny.D_MODEL}
    assert mib["cfg"] == sizes | {"parallel_attn_mlp": False}
    assert {"input->a0.h0<q>", "a0.h1->m0", "m0->a1.h3<v>", "a2.h3->logits"} < mib["edges"].keys()
    assert {end for name in mib["edges"] for end in re.sub("<.>", "", name).split("->")} == mib[
        "nodes"
    ].keys()
    by_size = sorted(mib["edges"].values(), key=lambda edge: -abs(edge["score"]))
    assert [edge["score"] for edge in by_size] == [edge.score for edge in task.circuit(10**6)]
    assert [edge["in_graph"] for edge in by_size] == [i < len(task.circuit()) for i in range(len(by_size))]

    qktrace("edges t.h5 --top 30 --plot circuit.svg")
    picture = ElementTree.parse("circuit.svg").getroot()
    texts = list(picture.iter("{http://www.w3.org/2000/svg}text"))
    assert picture.get("width") == "234pt"
    assert all(float(re.search(r"([\d.]+)px", text.get("style"))[1]) >= 7 for text in texts)
    heads = {end for edge in task.circuit(30) for end in (edge.source, edge.receiver) if end in HEADS}
    assert heads | {"query", "key", "value", "last"} <= {text.text for text in texts}


def test_a_drawing_has_each_head_above_its_place_and_its_sources(gpt2):
    task = gpt2.writer.task(ROWS, edges=True, **QUICK)
    ax = task.draw(edges=40)
    at = {text.get_text().split("\n")[0]: text.get_position() for text in ax.texts}
    columns = {place.name: at[place.name][0] for place in task.places if place.name in at}
    drawn = [row for row in task.heads if row.head in at]
    assert len({row.place for row in drawn}) > 1 and len(set(at.values())) == len(at)
    by_place = sorted(drawn, key=lambda row: (columns[row.place], at[row.head][0]))
    assert [at[row.head][0] for row in by_place] == sorted(at[row.head][0] for row in drawn)
    between_heads = [edge for edge in task.circuit(40) if {edge.source, edge.receiver} <= set(HEADS)]
    assert between_heads and all(at[edge.source][1] < at[edge.receiver][1] for edge in between_heads)
