"""A task's rows as people save them, its run when it is stopped or shared, and the file that it leaves."""

import csv
import json
from dataclasses import asdict
from pathlib import Path

import networkx
import pandas
import pytest
import tiny
from browsing import exported, needs_chromium
from patching import interrupt, rows
from serving import serving

import graphs
from attribution.analysis.tasks import faithfulness, study
from graphs.io.atomic import locked

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

QUICK = {"estimate": "gradient", "leading": 2, "sizes": [2]}
PAIRS = [
    ("the cat saw a dog and the", "the dog saw a cat and the", " cat", " dog"),
    ("a dog saw the cat and a", "a cat saw the dog and a", " dog", " cat"),
    ("the dog and a cat saw the", "the cat and a dog saw the", " dog", " cat"),
    ("a cat and the dog saw", "a dog and the cat saw", " cat", " dog"),
]
RECORDS = [dict(zip(("prompt", "counterfactual", "target", "against"), pair, strict=True)) for pair in PAIRS]


def figures(task):
    return [
        task.metric.prompt,
        task.metric.twin,
        *(row.effect for row in task.heads),
        task.faithfulness[0].value,
    ]


def json_lines(records):
    return "\n".join(map(json.dumps, records))


LAYOUTS = {
    "ours.jsonl": json_lines(RECORDS),
    "auto-circuit.json": json.dumps(
        {
            "prompts": [
                {"clean": p, "corrupt": c, "answers": [t], "wrong_answers": [a]} for p, c, t, a in PAIRS
            ]
        }
    ),
    "feature-circuits.json": json_lines(
        {"clean_prefix": p, "patch_prefix": c, "clean_answer": t, "patch_answer": a, "case": "x"}
        for p, c, t, a in PAIRS
    ),
    "weights.jsonl": json_lines(
        {"prompt": p, "counterfactual": c, "weights": {t: 1, a: -1}} for p, c, t, a in PAIRS
    ),
    "plain.csv": pandas.DataFrame(RECORDS).to_csv(index=False),
    "excel.csv": "\ufeff"
    + pandas.DataFrame(RECORDS).rename(columns=str.title).to_csv(sep=";", lineterminator="\r\n"),
    "lists.csv": pandas.DataFrame(
        [{**r, "target": [r["target"]], "against": [r["against"]]} for r in RECORDS]
    ).to_csv(),
}


@pytest.mark.filterwarnings("error:.* not used")
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_result(gpt2, tmp_path, name):
    (tmp_path / name).write_text(LAYOUTS[name], encoding="utf-8", newline="")
    task = gpt2.writer.task(tmp_path / name, **QUICK)
    assert not task.skipped
    assert figures(task) == pytest.approx(figures(gpt2.writer.task(RECORDS, **QUICK)))


def test_a_bad_row_is_reported_with_its_line_and_a_remnant_is_studied_only_if_asked(gpt2, tmp_path, capsys):
    first = RECORDS[0]
    bad = {
        "not JSON": '{"prompt": "the',
        '[1:"the" 2:" cat"]': {**first, "counterfactual": "the cat"},
        "no counterfactual": {**first, "counterfactual": None},
        "no tokens to measure": {**first, "target": None, "against": None},
        "not one": {**first, "target": ["two words", " cat"]},
        "2 times in the prompt": {**first, "roles": {"article": "the"}},
        "not in the prompt": {**first, "roles": {"bird": "owl"}},
        "cannot name a role": {**first, "roles": {"-3": " cat"}},
        "at one position": {**first, "roles": {"a": " cat", "b": 2}},
    }
    lines = [row if isinstance(row, str) else json.dumps(row) for row in (*RECORDS, *bad.values())]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    with pytest.raises(
        ValueError, match=r"9 of the 13 rows cannot be used. On line 5: it is not JSON.*usable"
    ):
        gpt2.writer.task(tmp_path / "t.jsonl", **QUICK)
    task = gpt2.writer.task(tmp_path / "t.jsonl", min_usable=0, **QUICK)
    assert list(task.skipped) == list(range(5, 5 + len(bad)))
    for message, problem in zip(bad, task.skipped.values(), strict=True):
        assert message in problem
    assert "line 5 is passed over: it is not JSON" in capsys.readouterr().err
    assert figures(task) == figures(gpt2.writer.task(RECORDS, **QUICK))


def test_repeats_and_names_change_nothing(gpt2):
    task = gpt2.writer.task([{**row, "name": "a/b"} for row in RECORDS + RECORDS[:2] * 25], **QUICK)
    once = gpt2.writer.task(RECORDS, **QUICK)
    assert (task.metric, task.heads, task.faithfulness) == (once.metric, once.heads, once.faithfulness)
    assert "50 rows are repeats" in task.warnings[0] and not task.skipped


def test_against_serves_the_rows_that_have_a_target_of_their_own(gpt2):
    own = [{**row, "against": None} for row in RECORDS]
    whole = gpt2.writer.task([{**row, "against": " saw"} for row in RECORDS], **QUICK)
    assert figures(gpt2.writer.task(own, against=" saw", **QUICK)) == figures(whole)


def test_positions_are_matched_by_role_or_from_the_end(gpt2):
    def places(records):
        return {
            place.name: (place.label, place.prompts) for place in gpt2.writer.task(records, **QUICK).places
        }

    automatic = places(RECORDS)
    assert automatic["target"] == ('[target] " cat" " dog"', 4) and automatic["last"][1] == 4
    roles = [{"verb": "saw"}, {"verb": " saw", "second": ["a", 2]}, {"verb": -2}, {"verb": 6}]
    named = places([{**row, "roles": own} for row, own in zip(RECORDS, roles, strict=True)])
    assert named["verb"] == ('[verb] " saw"', 4) and named["second"] == ('[second] " a"', 1)
    assert "target" not in named and named["-6"][1] == 4


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"keep": "9.9"}, "does not exist"),
        ({"keep": "L1:f3"}, "no dictionaries"),
        ({"keep": "L1:stream"}, "cannot be kept"),
        ({"keep": "1.1", "held_out": 0}, "hold some out"),
        ({"sizes": [13]}, "from 0 to 12"),
        ({"held_out": 1}, "below 1"),
        ({"leading": 51}, "from 0 to 50"),
        ({"min_usable": 2}, "from 0 to 1"),
        (
            {"prompts": [*RECORDS[:3], {**RECORDS[3], "against": None}]},
            "item 4: it measures a logit with no ag",
        ),
        ({"prompts": [*RECORDS[:3], {**RECORDS[3], "metric": "probability"}]}, "it measures a probability"),
        ({"prompts": RECORDS[:1] * 9}, "two or more"),
        ({"prompts": RECORDS[:1]}, "two or more"),
        ({"prompts": ["the cat", "a dog"]}, "On item 1: it has no tokens to measure"),
    ],
)
def test_a_task_that_makes_no_sense_is_refused(gpt2, asked, message):
    with pytest.raises(ValueError, match=message):
        gpt2.writer.task(**{"prompts": RECORDS, **asked})


@pytest.mark.parametrize("stage", ["measure_effects", "patch_heads", "follow_routes", "find_pairs", "judge"])
@pytest.mark.sampled(1)
def test_a_stopped_run_resumes_where_it_was(gpt2, tmp_path, monkeypatch, stage):
    monkeypatch.setattr("attribution.tracing.memory._TASK_TOKENS", 1)
    monkeypatch.setattr("attribution.analysis.tasks.schedule._WORK_A_SAVE", 0)
    given = rows(twins=stage != "judge")
    whole = gpt2.tracer.task(given, **QUICK)
    calls = interrupt(monkeypatch, faithfulness if stage == "judge" else study, stage, 3)
    with pytest.raises(KeyboardInterrupt):
        gpt2.tracer.task(given, tmp_path / "t.h5", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["t.h5.progress"]
    assert gpt2.tracer.task(given, tmp_path / "t.h5", **QUICK) == whole == graphs.load_task(tmp_path / "t.h5")
    done = [cases[0].number for *_, cases in calls]
    assert len(done) % 4 == 1 and len(set(done)) == 4  # heads may be patched in several rounds
    assert [path.name for path in tmp_path.iterdir()] == ["t.h5"]


def test_the_progress_of_another_task_is_not_used_and_still_resumes(gpt2, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(faithfulness, "judge", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gpt2.writer.task(rows(seed=1), tmp_path / "t.h5", **QUICK)
    with pytest.warns(UserWarning, match="other prompts or settings"):
        assert gpt2.writer.task(rows(), tmp_path / "t.h5", **QUICK) == gpt2.writer.task(rows(), **QUICK)
    (tmp_path / "u.h5.progress").write_text("my notes")
    with pytest.warns(UserWarning, match="is damaged"):
        gpt2.writer.task(rows(), tmp_path / "u.h5", **QUICK)
    monkeypatch.setattr(study, "measure_effects", lambda *arguments: 1 / 0)
    with pytest.warns(UserWarning, match="kept as"):
        gpt2.writer.task(rows(seed=1), tmp_path / "t.h5", **QUICK)
    assert [path.read_text() for path in tmp_path.glob("*.progress")] == ["my notes"]


def test_writers_of_one_task_keep_each_others_circuits(gpt2, tmp_path):
    path = tmp_path / "t.h5"
    loaded = gpt2.writer.task(RECORDS, path, **QUICK)
    added = gpt2.writer.task(RECORDS, path, keep="0.1", **QUICK)
    loaded.save(path)
    assert graphs.load_task(path) == added
    other = gpt2.writer.task(RECORDS, keep="1.1", **QUICK)
    other.save(path)
    saved = graphs.load_task(path)
    assert (saved.circuits, saved.kept) == ([*added.circuits, *other.circuits], other.kept)


@pytest.mark.parametrize("name", ["t.csv", "t-prompts.csv"])
def test_a_tasks_tables_do_not_replace_its_prompts(gpt2, tmp_path, name):
    pandas.DataFrame(RECORDS).to_csv(prompts := tmp_path / name, index=False)
    before = prompts.read_bytes()
    with pytest.raises(FileExistsError, match="left as it is"):
        gpt2.writer.task(prompts, **QUICK).export(tmp_path / "t.csv")
    assert list(tmp_path.iterdir()) == [prompts] and prompts.read_bytes() == before


def test_a_finished_task_gains_a_circuit_and_keeps_its_notes(gpt2, tmp_path, monkeypatch):
    path = tmp_path / "t.h5"
    first = gpt2.writer.task(RECORDS, path, keep="0.1", **QUICK)
    graphs.load(path).annotate(notes={"": "mine"}).save(path)
    fresh = gpt2.writer.task(RECORDS, keep="1.1,2.2", **QUICK)
    monkeypatch.setattr(study, "measure_effects", None)
    gpt2.writer.task(RECORDS, path, keep="1.1,2.2", **QUICK)
    saved = graphs.load_task(path)
    assert [circuit.value for circuit in saved.circuits] == [
        first.kept,
        fresh.kept,
    ] and saved.kept == fresh.kept
    assert saved.example.annotations.notes == {"": "mine"}


def test_a_tasks_file_is_not_lost_to_a_trace_or_to_a_second_run(gpt2, tmp_path):
    task = gpt2.writer.task(RECORDS, tmp_path / "t.h5", **QUICK)
    with locked(tmp_path / "t.h5.progress"), pytest.raises(FileExistsError, match="another run"):
        gpt2.writer.task(rows(), tmp_path / "t.h5", **QUICK)
    with pytest.warns(UserWarning, match="the results of a task"):
        gpt2.graph.save(tmp_path / "t.h5")
    assert graphs.load_task(tmp_path / "t.kept-1.h5") == task
    with pytest.raises(ValueError, match="no task"):
        graphs.load_task(tmp_path / "t.h5")


def test_torchrun_processes_share_the_prompts_and_report_once(gpt2, tmp_path, torchrun):
    (tmp_path / "t.jsonl").write_text(json_lines(rows()))
    done = torchrun(
        "task", "t.jsonl", "--out=t.h5", "--dtype=float64", "--json", "--bos", "--model", gpt2.model
    )
    assert json.loads(done.stdout)["metric"]["prompts"] == 8, done.stderr
    assert done.stderr.count("does the task") == 1
    assert figures(graphs.load_task(tmp_path / "t.h5")) == pytest.approx(figures(gpt2.writer.task(rows())))


def test_the_commands_open_a_tasks_file(qktrace):
    Path("t.jsonl").write_text(json_lines(RECORDS))
    report = qktrace("task t.jsonl --dictionaries dicts --out t.h5 --keep 0.1,2.3 --leading 3 --plot t.png")
    assert (
        report.startswith("The model does the task on") and "Kept" in report and Path("t.png").stat().st_size
    )
    task = graphs.load_task("t.h5")
    found = qktrace("task t.jsonl --dictionaries dicts --out t.h5 --leading 3 --json")
    assert found["kept"] == task.kept and found["metric"]["twin"] == task.metric.twin
    assert len(found["heads"]) == tiny.N_LAYERS * tiny.N_HEADS and found["faithfulness"][-1]["heads"] == 12
    assert qktrace("heads t.h5 --top 2 --json") == [asdict(row) for row in task.heads[:2]]
    account = next(account for account in task.accounts if account.terms)
    assert all(sentence in qktrace("explain t.h5") for sentence in account.in_short)
    assert len(qktrace("explain t.h5 --top 1 --json")["heads"]) == 1
    assert qktrace(f"qk t.h5 --head {account.head} --basis writes --json")["gap"] == account.terms[1].gap
    assert "query side" in qktrace(f"qk t.h5 --head {account.head}")
    assert qktrace(f"qk t.h5 --head {task.heads[-1].head} --json")["pairs"]
    assert qktrace("qk t.h5 --head 2.1 --query -1 --key 2 --json")["change"]
    assert {edge["through"] for edge in qktrace("edges t.h5 --side qk --json")} == {"query", "key"}
    assert "Faithfulness" in qktrace("info t.h5")

    qktrace("export t.h5 --out t.csv")
    with Path("t.csv").open() as file:
        assert [f"{row['layer']}.{row['head']}" for row in csv.DictReader(file)] == [
            row.head for row in task.heads
        ]
    assert len(pandas.read_csv("t-faithfulness.csv")) == len(task.faithfulness + task.feature_faithfulness)
    qktrace("export t.h5 --out t.graphml")
    assert networkx.read_graphml("t.graphml").number_of_edges() == len(task.edges)


def test_the_commands_take_the_twins_that_are_named_and_count_what_they_leave(qktrace):
    records = [
        {"prompt": p, "choices": [a[1:], t[1:]], "answerKey": 1}
        | {"flip_counterfactual": {"prompt": c}, "other_counterfactual": {"prompt": p}}
        for p, c, t, a in PAIRS
    ]
    Path("t.jsonl").write_text(json_lines([*records, {"prompt": "a"}]))
    command = "task t.jsonl --model model --out t.h5 --leading 0 --estimate gradient"
    assert "name one (--twin-column)" in qktrace(command, code=2)
    command += " --twin-column flip_counterfactual"
    assert "1 of the 5 rows cannot be used" in qktrace(command, code=2)
    found = qktrace(f"{command} --min-usable 0.8 --json")
    assert (found["metric"]["prompts"], list(found["skipped"])) == (4, ["5"])
    qktrace(
        "trace --prompts t.jsonl --twin-column flip_counterfactual --model model --out all --max-nodes 20"
    )
    assert "".join(graphs.load("all/00001.h5").twin_tokens[1:]) == PAIRS[0][1]


def test_the_commands_trace_and_steer_a_twin_with_a_metric(qktrace):
    prompt, twin, *_ = PAIRS[0]
    asked = """--target '[" cat", " dog"]' --against ' a' --against ' the' --metric probability"""
    report = qktrace(f"trace '{prompt}' --counterfactual '{twin}' {asked} --model model --out t.h5")
    assert 'the probability of " cat" " dog", less that of " a" " the"' in report and "Difference" in report
    assert "Its effect against the twin" in qktrace(
        "explain t.h5 --stored-only"
    ) and "in the twin" in qktrace("heads t.h5")
    assert "the change of" in qktrace("qk t.h5 --head 2.1 --query -1 --key 2 --versus rest --marginal query")
    steered = qktrace("steer t.h5 --set key/2.1=twin --set residual/L0:mlp@2=twin --scale 1,0")
    assert "Setting the key of head 2.1@1:8 to the twin's" in steered and 'The control "active"' in steered
    Path("p.json").write_text(LAYOUTS["auto-circuit.json"])
    qktrace("trace --prompts p.json --model model --out many --max-nodes 20 --estimate gradient")
    assert "".join(graphs.load("many/00001.h5").twin_tokens[1:]) == twin


@needs_chromium
def test_the_page_shows_the_task_and_leads_to_its_example(gpt2, page, tmp_path):
    with_roles = [{**row, "roles": {"a role": 2}} for row in RECORDS]
    task = gpt2.tracer.task(with_roles, tmp_path / "t.h5", keep="0.1", estimate="gradient", leading=2)
    with serving(tmp_path / "t.h5") as url:
        for address in (exported(tmp_path / "t.h5"), url):
            page.show(address)
            assert page.locator(".map [data-head]").count() == len(task.heads)
            second = task.accounts[1]
            page.locator(f'.map [data-head="{second.head}"]').click()
            assert " ".join(second.in_short[0].split()) in " ".join(
                page.locator(".account").inner_text().split()
            )
            page.get_by_role("button", name="Open the example's graph").click()
            page.wait_for_selector(".twin")
            assert not page.locator(".task").is_visible()
            page.get_by_role("button", name="Back to the task").click()
            assert page.locator(".task").is_visible() and not page.locator("main").is_visible()
