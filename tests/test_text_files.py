"""Corpus and prompt files as people save them."""

import pytest

from attribution.models.loading import load_model
from dictionaries import text_files
from dictionaries.text_files import read_prompt, read_sequences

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
    monkeypatch.setattr(text_files, "_PASSAGE_CHARACTERS", 10)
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
