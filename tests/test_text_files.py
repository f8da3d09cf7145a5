"""Corpus and prompt files as people save them."""

import gzip
import json
from itertools import islice

import datasets
import pytest
import torch

from attribution.inputs.prompt_files import read_prompt
from attribution.models.loading import load_model
from dictionaries.corpus import sources

TEXT = "the cat saw a caf\xe9\n  and the dog \u2192 did not\nthe end of it"
SAVED = {
    "final newline": (TEXT + "\n").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": (TEXT + "\n").replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": (TEXT + "\n").replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
}
UNTIDY = ("\n" + TEXT.replace("\n", " \n \n\n").replace("\xe9", "e\u0301") + "\n\n").encode()


@pytest.fixture
def model(gpt2):
    return load_model(gpt2.model)


def read_sequences(model, text, length, limit, dataset=None, split="train", field="text"):
    found = sources.Sources.of(text, dataset, split, field).sequences(model, length)
    return torch.tensor(list(islice(found, limit)))


def written(folder, content, name="text.txt"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("form", SAVED)
def test_a_prompt_file_reads_as_the_clean_one(tmp_path, form):
    assert read_prompt(written(tmp_path, SAVED[form])) == TEXT


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("Q:\n\nA:\n", "white space"), ("a \nb", "white space"), ("a\xa0b", "no-break"), ("e\u0301", "accent")],
)
def test_a_prompt_keeps_what_an_editor_hides_and_warns(tmp_path, prompt, message):
    with pytest.warns(UserWarning, match=message):
        assert read_prompt(written(tmp_path, f"{prompt}\n".encode())) == prompt


@pytest.mark.parametrize("form", [*SAVED, "untidy"])
def test_a_corpus_gives_the_tokens_of_the_clean_one(tmp_path, model, form, monkeypatch):
    monkeypatch.setattr(sources, "_PASSAGE_CHARACTERS", 20)
    sequences = read_sequences(model, [written(tmp_path, SAVED.get(form, UNTIDY))], 4, 100)
    lines = [token for line in TEXT.split("\n") for token in model.encode(line + "\n")]
    assert sequences[:, 0].tolist() == [model.bos] * (len(lines) // 3)
    assert sequences[:, 1:].flatten().tolist() == lines[: len(lines) // 3 * 3]


def test_every_file_has_its_turn(tmp_path, model):
    sizes = {"A": 99, "B": 7, "C": 1, "D": 99}
    paths = [written(tmp_path, name.encode() * size, name) for name, size in sizes.items()]
    with pytest.warns(UserWarning, match="C is not used"):
        sequences = read_sequences(model, paths, 4, 9)
    assert "".join(model.vocabulary.text_of(int(row[1])) for row in sequences) == "ABDABDADA"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("fine\ncaf\xe9".encode("cp1252"), "not UTF-8 on line 2"),
        (b"PK\3\4\0\0\0\0\0\0", "NUL byte on line 1"),
        ("text".encode("utf-16")[:-1], "UTF-16"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_prompt(written(tmp_path, content))


def records(field="text"):
    return "".join(json.dumps({"id": 1, field: line}) + "\n" for line in TEXT.split("\n"))


@pytest.fixture
def clean(tmp_path, model):
    return read_sequences(model, written(tmp_path, TEXT.encode(), "clean"), 4, 100).tolist()


@pytest.mark.parametrize(
    "content",
    [
        records().encode(),
        ("\n" + records().replace("\n", "\r\n\r\n") + '{"text": null}').encode("utf-16"),
        json.dumps({"text": TEXT.replace("\n", " \r\n\r\n")}, ensure_ascii=False).encode("utf-8-sig"),
        json.dumps(TEXT).encode(),
    ],
    ids=["plain", "windows", "one record", "bare strings"],
)
def test_json_lines_give_the_tokens_of_the_plain_text(tmp_path, model, clean, content):
    assert read_sequences(model, written(tmp_path, content, "a.JSONL"), 4, 100).tolist() == clean


def test_a_folder_is_its_text_files_end_to_end(tmp_path, model, clean):
    (folder := tmp_path / "corpus" / "b").mkdir(parents=True)
    first, second, third = TEXT.split("\n")
    written(folder.parent, first.encode(), "a.txt")
    written(folder, second.encode("utf-16"), "a.md")
    written(folder.parent, json.dumps({"text": third}).encode(), "c.jsonl")
    written(folder, b"\0\1", "._a.txt")
    written(folder, b"\0\1", "photo.png")
    with pytest.warns(UserWarning, match="1 files .* not read, such as photo.png"):
        assert read_sequences(model, folder.parent, 4, 100).tolist() == clean


@pytest.mark.parametrize("form", ["saved", "parquet", "repository"])
def test_a_data_set_gives_the_tokens_of_the_plain_text(tmp_path, model, clean, form, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows, path = datasets.Dataset.from_dict({"body": TEXT.split("\n")}), tmp_path / "data"
    if form == "saved":
        datasets.DatasetDict({"train": rows.select([0]), "test": rows}).save_to_disk(path)
    elif form == "parquet":
        rows.to_parquet(path := path.with_suffix(".parquet"))
    else:
        rows.select([0]).to_parquet(path / "train.parquet")
        rows.to_parquet(path / "test.parquet")
    assert read_sequences(model, [], 4, 100, path, "test", "body").tolist() == clean
    with pytest.raises(ValueError, match="has no field 'text', only 'body'"):
        read_sequences(model, [], 4, 100, path)
    if form != "parquet":
        with pytest.raises(ValueError, match="has the splits train, test, and no dev"):
            read_sequences(model, [], 4, 100, path, "dev", "body")


def test_a_compressed_data_file_is_read_as_what_it_holds(tmp_path, model, clean, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    path = written(tmp_path, gzip.compress(records().encode()), "part.00.json.gz")
    assert read_sequences(model, [], 4, 100, path).tolist() == clean
    with pytest.raises(ValueError, match="its name must end in"):
        read_sequences(model, [], 4, 100, written(tmp_path, b"a\tb", "rows.tsv"))


def test_a_named_data_set_is_streamed_only_as_far_as_needed(model, monkeypatch):
    calls = []

    def endless():
        while True:
            yield {"text": TEXT}

    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or {"train": endless()}
    )
    assert len(read_sequences(model, [], 4, 50, "someone/corpus:small")) == 50
    assert calls == [(("someone/corpus", "small"), {"streaming": True})]


def test_one_long_line_is_tokenised_in_pieces_with_the_same_result(tmp_path, model, monkeypatch):
    line, sizes, encode = "the cat saw a dog and " * 50 + "the", [], type(model).encode
    whole = model.encode(line + "\n")
    monkeypatch.setattr(sources, "_PASSAGE_CHARACTERS", 20)
    monkeypatch.setattr(
        type(model), "encode", lambda self, text: sizes.append(len(text)) or encode(self, text)
    )
    assert read_sequences(model, written(tmp_path, line.encode()), 2, 999)[:, 1].tolist() == whole
    assert max(sizes) <= 40


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        (records("body"), "line 1 has no field 'text', only 'id', 'body'"),
        ('{"text": [1, 2]}', "line 1 holds a list"),
        (r'{"text": "a \ud83d"}', "line 1 has half of an escaped character"),
    ],
)
def test_bad_json_lines_are_refused_by_line(tmp_path, model, content, message):
    with pytest.raises(ValueError, match=message):
        read_sequences(model, written(tmp_path, content.encode(), "a.jsonl"), 4, 100)
