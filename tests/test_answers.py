"""Ids against texts, and leading spaces, where a real model's predictions decide what a table means."""

import json

import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attribution
import graphs
from attribution.analysis.tasks.cases import read_rows
from attribution.inputs.prompt_files import entries_of

pytestmark = pytest.mark.pretrained

MODEL = "distilbert/distilgpt2"
WENT = "When Mary and John went to the store, John gave a drink to"
COUNT = "The count went 14, 15, 16,"
YEARS = "The war lasted from the year 1732 to the year 17"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


@pytest.fixture(scope="module")
def tracer(model, tokenizer):
    return attribution.Tracer.load(model=model, tokenizer=tokenizer, device="cpu")


def in_every_format(folder, record):
    frame = pandas.DataFrame([record])
    frame.to_csv(folder / "a.csv", index=False)
    (folder / "a.jsonl").write_text(json.dumps(record))
    return frame, folder / "a.csv", folder / "a.jsonl"


def read(tracer, prompts):
    shared = dict.fromkeys(("target", "against", "position", "metric"))
    with torch.no_grad():
        return read_rows(tracer._model, entries_of(prompts), shared)


@pytest.mark.parametrize(
    ("prompt", "given", "meant", "notes"),
    [
        (WENT, (5335, 1757), (" Mary", " John"), ['5335 is the id of " Mary", and not the text "5335"']),
        (WENT, ([5335], [1757]), (" Mary", " John"), ["read as ids"]),
        (YEARS, (45, 31), ("45", "31"), ['45 is the text "45", and not the id of "N"']),
        (COUNT, (17, 44), (" 17", " 44"), ["read as texts", '"17" is read as " 17"']),
        (WENT, (" Mary", "John"), (" Mary", " John"), ['"John" is read as " John"']),
        (WENT, ("Mary", "Sullivan"), (" Mary", " Sullivan"), ['"Mary" is read as " Mary"']),
        (YEARS, ([" 45"], [" 31"]), ("45", "31"), ['" 45" is read as "45"']),
        (YEARS, (["45"], ["04"]), ("45", "04"), []),
        (WENT, (" John", "John"), (" John", "John"), []),
        (WENT, (" Mary", "logit:7554"), (" Mary", "John"), []),
    ],
)
def test_every_format_gives_the_tokens_that_were_meant(
    tracer, tokenizer, tmp_path, prompt, given, meant, notes
):
    for prompts in in_every_format(tmp_path, {"prompt": prompt, "target": given[0], "against": given[1]}):
        rows = read(tracer, prompts)
        assert [tokenizer.decode([token]) for token in rows.cases[0].metric.metric.tokens] == list(meant)
        assert all(part in note for part, note in zip(notes, rows.notes, strict=True))


def test_numbers_that_the_model_cannot_place_are_refused_with_both_readings(tracer, tmp_path):
    for prompts in in_every_format(tmp_path, {"prompt": "It rained", "target": 1234}):
        (problem,) = read(tracer, prompts).skipped.values()
        assert '1234 could be the id of " put" or the text "1234"' in problem
    for prompts in (
        [{"prompt": "It rained", "target": 1234}],
        [{"prompt": "It rained", "target_id": "1234"}],
    ):
        assert read(tracer, prompts).cases[0].metric.metric.tokens == [1234]


def test_a_task_measures_the_answers_that_were_meant_and_says_so(tracer, model, tokenizer):
    prompts = [WENT, WENT.replace("store", "park")]
    records = [{"prompt": prompt, "target": " Mary", "against": "John"} for prompt in prompts]
    with pytest.warns(UserWarning, match='in 2 of 2 rows, such as item 1, "John" is read as " John"'):
        task = tracer.task(records, leading=0, held_out=0, estimate="gradient")
    logits = model(
        **tokenizer([tokenizer.bos_token + prompt for prompt in prompts], return_tensors="pt")
    ).logits
    assert task.metric.prompt == pytest.approx(
        (logits[:, -1, 5335] - logits[:, -1, 1757]).mean().item(), abs=1e-3
    )
    assert "is read as" in task.warnings[0]


def test_a_trace_checks_its_answers_too(tracer, tmp_path):
    with pytest.warns(UserWarning, match='"John" is read as " John"'):
        graph = tracer.trace(WENT, target=" Mary", against="John", max_nodes=20)
    assert graph.against.token == " John" and "logit:7554" in graph.provenance.warnings[0]
    with pytest.warns(UserWarning, match='in 1 of 1 rows, such as item 1, "Mary" is read as " Mary"'):
        (result,) = tracer.trace_prompts([{"prompt": WENT, "weights": {"Mary": 1}}], tmp_path, max_nodes=20)
    assert graphs.load(result.path).targets[0].token == " Mary"


def test_clear_rows_settle_the_spelling_of_unclear_ones(tracer):
    subjects = ["senators near the surgeon", "keys to the cabinet", "dogs by the tree", "boys near the car"]
    bare = [{"prompt": f"The {subject}", "target": "are", "against": "is"} for subject in subjects]
    bare.append({"prompt": "The man near the cars", "target": "likes", "against": "like"})
    spaced = [row | {side: f" {row[side]}" for side in ("target", "against")} for row in bare]
    found, expected = (
        [case.metric.metric.tokens for case in read(tracer, rows).cases] for rows in (bare, spaced)
    )
    assert found == expected and len(found) == len(bare)
    with pytest.warns(UserWarning, match="is read as"):
        graph = tracer.trace(bare[0]["prompt"], target="are", against="is", max_nodes=10)
    assert (graph.targets[0].token, graph.against.token) == (" are", " is")


def test_a_misspelt_column_is_refused():
    with pytest.raises(ValueError, match="'agianst' and no 'against'"):
        entries_of([{"prompt": WENT, "target": " Mary", "agianst": " John"}])
