"""Tables of prompts and labels: which columns are read, and what is ambiguous."""

import csv
import gzip
import io
import json
import warnings

import pandas
import pytest

from attribution.cli.options import check_prompts
from attribution.inputs.prompt_files import entries_of, read_prompt
from dictionaries.corpus.text_files import read_lines
from dictionaries.features.label_files import read_labels
from dictionaries.features.store import FeatureStore

RECORDS = [
    {"prompt": 'one, "two"\nthree', "target": " dog", "position": 1},
    {"prompt": " NA", "target": "true"},
]
EXPECTED = [(r["prompt"], {key: r[key] for key in r if key != "prompt"}) for r in RECORDS]


def as_csv(delimiter):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([["Prompt", "TARGET", "position"], *(record.values() for record in RECORDS)])
    return text.getvalue()


PROMPT_FILES = {
    "a.csv": as_csv(","),
    "titled.csv": "My prompts\n\n" + as_csv(";"),
    "a.tsv": as_csv("\t"),
    "spreadsheet.txt": as_csv("\t"),
    "pandas.csv": pandas.DataFrame(RECORDS).to_csv(),
    "pandas.jsonl": pandas.DataFrame(RECORDS).to_json(orient="records", lines=True),
    "a.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "indented.txt": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"prompts": RECORDS}),
    "beside.json": json.dumps({"labels": [], "places": {"end": 3}, "prompts": RECORDS}),
    "columns.json": pandas.DataFrame(RECORDS).to_json(),
    "lists.json": json.dumps({key: [record.get(key) for record in RECORDS] for key in RECORDS[0]}),
    "wide-title.csv": "Text,made today,by me\n" + as_csv(",") + ",,\r\n",
    "excel.csv": "sep=|\r\n" + as_csv("|"),
    "pasted.csv": f"```csv\n{as_csv(',')}```\n",
    "pasted.json": f"```json\n{json.dumps(RECORDS, indent=2)}\n```",
    "commas.txt": as_csv(","),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
}


def written(folder, name, text, encoding="utf-8"):
    content = text.encode(encoding)
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("suffix", "encoding"), [("", "utf-8"), ("", "utf-16"), (".gz", "utf-8-sig")])
@pytest.mark.parametrize("name", PROMPT_FILES)
def test_every_kind_of_table_gives_the_same_prompts(tmp_path, name, suffix, encoding):
    entries = entries_of(written(tmp_path, name + suffix, PROMPT_FILES[name], encoding))
    assert [(entry.prompt, entry.target) for entry in entries] == EXPECTED


def test_records_and_a_data_frame_give_them_too():
    for given in (RECORDS, iter(RECORDS), pandas.DataFrame(RECORDS)):
        assert [(entry.prompt, entry.target) for entry in entries_of(given)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", 'He read\n{"text": "hi"}\nand left', ["He read", '{"text": "hi"}', "and left"]),
        ("a.txt", "text\nprompt, he said", ["text", "prompt, he said"]),
        ("a.csv", "the cat\nWell, a dog", ["the cat", "Well, a dog"]),
        ("a.tsv", "prompt\nWell,he went out,", ["Well,he went out,"]),
        ("a.txt", "Name, text, and key go\na dog", ["Name, text, and key go", "a dog"]),
        ("a.txt", '"the cat"\n{"prompt": "a dog"}', ["the cat", "a dog"]),
        ("a.json", '["the cat", "a dog"]', ["the cat", "a dog"]),
        ("a.json", '{"prompt": "the cat"}', ["the cat"]),
        ("a.csv", "My prompts, of today\nprompt\nthe cat", ["the cat"]),
        (
            "a.csv",
            "prompt,target\n'Tis the dogs', a\n'Twas the cats', b",
            ["'Tis the dogs'", "'Twas the cats'"],
        ),
        ("a.json", '{"token_ids": [5, 6]}', [[5, 6]]),
        ("a.txt", "GIF89a \x1b[0m +AGE-", ["GIF89a \x1b[0m +AGE-"]),
        ("a.csv", 'token_ids\n"[5, 6]"', [[5, 6]]),
    ],
)
def test_what_is_a_prompt(tmp_path, name, text, prompts):
    with warnings.catch_warnings(action="ignore"):
        assert [entry.prompt for entry in entries_of(written(tmp_path, name, text))] == prompts


def test_an_ambiguous_table_of_prompts_names_its_columns(tmp_path):
    with pytest.raises(ValueError, match=r"no column named prompt.*sentence,answer"):
        entries_of(written(tmp_path, "a.csv", "sentence,answer\nthe cat,text\na dog,audio"))
    with pytest.raises(ValueError, match=r"no column named prompt.*starts with 'sentence'"):
        entries_of(written(tmp_path, "a.csv", "sentence\nthe cat\na dog"))
    both, twice, long = (
        entries_of(written(tmp_path, "a.csv", text))[0].problem
        for text in ("prompt,text\na,b", "prompt,Prompt\na,b", "prompt\none,")
    )
    assert "in prompt and text" in both and "'prompt' and 'Prompt'" in twice and "more cells" in long


def test_what_a_table_leaves_in_doubt_is_said(tmp_path):
    with pytest.warns(UserWarning, match="are dropped too"):
        entries_of(written(tmp_path, "a.csv", "prompt, target\nthe cat, sat"))
    (entry,) = entries_of(written(tmp_path, "a.tsv", 'prompt\ttarget\n"Hello\ta\nhe said"\tb'))
    assert "takes in the next rows" in entry.problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'// mine\n[\n"a"]', "is not valid JSON"),
        ("a.xlsx", b"PK\3\4", "workbook"),
        ("a.tsv", b'prompt\ttarget\na\tb\n"Hello," he said\t to', "line 3: a cell opens with a quote"),
        (
            "a.csv",
            "prompt\ncaf\xe9\n".encode() + b"na\xefve",
            "line 3. Its byte 0xef is '\xef' in Windows-1252",
        ),
        ("a.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "under train and under test"),
        ("a.json", json.dumps([{"prompt": "a"}] * 4).encode(), "more than 3 prompts"),
    ],
)
def test_a_refusal_names_the_true_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("attribution.inputs.limits.PROMPTS", 3)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        entries_of(tmp_path / name)


@pytest.mark.parametrize("layout", [lambda rows: rows, lambda rows: {"prompts": rows}])
def test_too_many_records_on_one_line_are_refused_before_any_model_loads(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("attribution.inputs.limits.PROMPTS", 3)
    with pytest.raises(ValueError, match="more than 3 prompts"):
        check_prompts(written(tmp_path, "a.json", json.dumps(layout([{"prompt": "a"}] * 4))))


def test_a_long_cell_is_read_and_the_processs_own_limit_stays(tmp_path):
    limit = csv.field_size_limit()
    (entry,) = entries_of(written(tmp_path, "a.csv", "prompt\n" + "a" * 2 * limit))
    assert (len(entry.prompt), csv.field_size_limit()) == (2 * limit, limit)


def test_white_space_that_would_change_the_tokens_is_dropped_or_told(tmp_path):
    with pytest.warns(UserWarning, match="first on line 3: a space that starts only one"):
        entries = entries_of(written(tmp_path, "a.csv", "prompt,twin,target\n a, b, c\nd, e, f"))
    assert [(e.prompt, e.twin, e.target["target"]) for e in entries] == [(" a", " b", " c"), ("d", "e", " f")]
    with pytest.warns(UserWarning, match="white space at the end .* first on line 2"):
        entries_of(written(tmp_path, "a.jsonl", '{"prompt": "a"}\n{"prompt": "b "}'))


MULTIPLE_CHOICE = {"prompt": "a", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": 1}
TWINS = {"abc_counterfactual": {"prompt": "b"}, "s2_io_flip_counterfactual": {"prompt": "c"}}


@pytest.mark.parametrize(
    ("record", "twin_column", "expected"),
    [
        ({"prompt": "a", "Twin": "b", "target": " x", "against": " y"}, None, ("b", " x", " y")),
        ({"clean": "a", "corrupted": "b", "correct_idx": 5, "incorrect_idx": 6}, None, ("b", 5, 6)),
        ({"clean": "a", "corrupted": "b", "correct_idx": 52}, None, ("b", None, None)),  # a year
        (
            {"clean": "a", "corrupted": "b", "corrupted_hard": "c", "target_id": 5, "against_id": [6, 7]},
            "corrupted_hard",
            ("c", 5, [6, 7]),
        ),
        (
            {"clean": "a", "answers": ["x"], "answers_idx": [5], "corrupted_answers_idx": [6, 7]},
            None,
            (None, [5], [6, 7]),
        ),
        (
            {"prompt": "a", "choices": ["x", "y"], "answerKey": 1, **TWINS},
            "s2_io_flip_counterfactual",
            ("c", " y", [" x"]),
        ),
        (
            MULTIPLE_CHOICE | {"symbol_counterfactual": {**MULTIPLE_CHOICE, "prompt": "b", "answerKey": 0}},
            None,
            ("b", ["B"], ["A"]),
        ),
        (
            {"prompt": "a", "label": 7, "random_counterfactual": {"prompt": "b", "label": 9}},
            None,
            ("b", ["7"], ["9"]),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.* not used")
def test_published_layouts_are_read_in_every_format(tmp_path, record, twin_column, expected):
    frame = pandas.DataFrame([record])
    files = written(tmp_path, "a.jsonl", json.dumps(record)), written(tmp_path, "a.csv", frame.to_csv())
    for given in ([record], frame, *files):
        (entry,) = entries_of(given, twin_column=twin_column)
        assert (entry.twin, entry.target.get("target"), entry.target.get("against")) == expected
        assert entry.prompt == "a"


def test_one_of_several_twins_must_be_named():
    records = [{"prompt": "a", **TWINS}]
    with pytest.raises(ValueError, match="abc_counterfactual, s2_io_flip_counterfactual: name one"):
        entries_of(records)
    with pytest.raises(ValueError, match="has no column 'abd'"):
        entries_of(records, twin_column="abd")
    assert [(entry.twin, entry.problem) for entry in entries_of(records, twin_column="")] == [(None, None)]


def test_gzipped_text_is_read_and_a_cut_one_is_refused(tmp_path):
    path = written(tmp_path, "a.txt.gz", "caf\xe9\nau lait\n")
    assert (read_prompt(path), list(read_lines(path))) == ("caf\xe9\nau lait", ["caf\xe9\n", "au lait\n"])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole gzip file"):
        read_prompt(path)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("index,layer,feature_id,label\n0,3,57,a\n1,3,58,b", {"L3:f57": "a", "L3:f58": "b"}),
        (",Layer,Feature Index,Label\n0,3,57,a", {"L3:f57": "a"}),
        ("layer,feature,name,description\n3,57,Aunt,after Aunt", {"L3:f57": "after Aunt"}),
        ("layer,feature,name\n3,57,Aunt", {"L3:f57": "Aunt"}),
        ("name,label,description\nL3:f57,short,long", {"L3:f57": "short"}),
        ("name,label\nL3:f57,a\nL3:f57,b\nL3:f57,a", {"L3:f57": "a; b"}),
        ('{"L3:f57": "a", "L3:f57": "b"}', {"L3:f57": "a; b"}),
        ("hook,layer,feature,label\nblocks.2.hook_resid_post,2,7,a", {"L3:f7": "a"}),
        ("hook,layer,feature,label\nblocks.2.hook_resid_post,3,7,a", {"L3:f7": "a"}),
        ("Made by Matt, today, for all\nsae,name,label\ndicts/matt,L3:f7,a", {"L3:f7": "a"}),
        (
            '[{"name": "L3:f7", "label": "a"}]\n[{"name": "L3:f8", "label": "b"}]',
            {"L3:f7": "a", "L3:f8": "b"},
        ),
        ("site,layer,feature,label\nresid_pre,2,7,a", {"L2:f7": "a"}),
        pytest.param(f"name,label,examples\nL3:f57,a,{'x' * 200_000}", {"L3:f57": "a"}, id="a long line"),
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "labels.gz"])
def test_which_feature_a_row_labels(tmp_path, name, text, labels):
    found = read_labels(written(tmp_path, name, text), FeatureStore(tmp_path, {}, required=True))
    assert {str(feature): label for feature, label in found.items()} == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("component,layer,feature,label\nattn,2,7,a", "its component is 'attn'"),
        ('{"hook_name": "blocks.2.hook_mlp_out", "name": "L2:f7", "label": "a"}', "of the residual stream"),
        ("hook,layer,feature,label\nblocks.5.hook_resid_pre,2,7,a", "'layer' and 'hook'"),
        ("layer,feature,feature_id,label\n2,7,8,a", "'feature' and 'feature_id'"),
        ("index,layer,sae_feature,label\n0,2,7,a", "'index' and 'sae_feature'"),
        ("name,layer,feature,label\nL2:f7,2,8,a", "'name' says L2:f7, and 'feature' says L2:f8"),
        ("name,description,explanation\nL2:f7,a,b", "'description' and 'explanation'"),
        ('{"layer": "5-gemmascope-res-16k", "index": "1", "description": "a"}', "were trained by qktrace"),
    ],
)
def test_an_ambiguous_label_or_one_of_another_site_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_labels(written(tmp_path, "labels", text), FeatureStore(tmp_path, {}, required=True))
