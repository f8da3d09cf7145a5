"""What the docs show, list and link to is true. test_manual.py runs their examples."""

import re

import nbclient
import nbformat
import pytest
import tiny
import torch
from manual import NOTEBOOK, PAGES, ROOT, blocks, examples, printed_by

import graphs
from attribution.engine.qk import score_terms
from scripts import write_reference


@pytest.mark.pretrained
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
@pytest.mark.sampled(1)
def test_the_output_that_they_show_is_what_the_real_model_gives(page, tmp_path, monkeypatch):
    """A shown line is the start of a printed one. Its numbers may differ in their last digits."""

    def words_and_numbers(line):
        number = r"[-+]?\d+\.\d+(?:e-\d+)?|\d+(?=%)"
        return " ".join(re.sub(number, "#", line).split()), list(map(float, re.findall(number, line)))

    monkeypatch.chdir(tmp_path)
    for example in examples(ROOT / page):
        if isinstance(example, str) and "Tracer" not in example:  # it writes a file of prompts
            exec(example, {})
    commands = (words for words in examples(ROOT / page) if words[0] == "qktrace")
    untrained = [words for words in commands if not {"view", "train", "--dictionaries"} & set(words)]
    printed = list(map(words_and_numbers, "".join(map(printed_by, untrained)).splitlines()))
    shown = "".join(text for language, text in blocks(ROOT / page) if language == "text")
    for line in filter(None, shown.splitlines()):
        words, numbers = words_and_numbers(line)
        alike = [found[: len(numbers)] for text, found in printed if text.startswith(words)]
        assert pytest.approx(numbers, rel=0.07, abs=0.01) in alike, line


def test_the_worked_example_is_the_engines():
    rows = re.findall(r"^\|.*\|$", (ROOT / "docs" / "method.md").read_text(encoding="utf-8"), re.MULTILINE)
    keys, *queries = (
        torch.tensor([list(map(float, pair)) for pair in re.findall(r"\((\S+), (\S+)\)", row)])
        for row in (rows[0], *rows[2:4])
    )
    cells = [[float(cell.strip(" *")) for cell in row.split("|")[2:5]] for row in rows[2:4]]
    assert score_terms(torch.cat(queries), keys, 1.0).tolist() == cells


@pytest.mark.sampled(0)
def test_the_notebook_shows_its_page_and_figures_in_a_real_kernel(gpt2, tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells[
        1
    ].source += f"\nMODEL, PROMPT, TRAINING = {str(gpt2.model)!r}, {tiny.PROMPT!r}, {tiny.TRAINING!r}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [
        kind
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        for kind in output.get("data", ())
    ]
    assert (shown.count("text/html"), shown.count("image/png")) == (1, 3)
    assert len(graphs.load(tmp_path / "tutorial.h5").sweeps) == 1


def test_the_reference_lists_every_command_option_name_and_argument():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        headings = (
            re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        )
        assert anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ], link
