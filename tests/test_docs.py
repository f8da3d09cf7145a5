"""What the docs tell a user to run is run, and what they list and link to is there."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest
import tiny
import torch
from click.testing import CliRunner

import graphs
from attribution.cli import main
from attribution.engine.qk import score_terms
from graphs.server.app import Server
from scripts import write_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FIRST_PAGES = ["README.md", "docs/tutorial.md"]
PROMPT = "The ferry stopped at Port Ellery before noon. Tourists rarely visit Port"


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    script = "".join(blocks(page, "sh"))
    assert f'PROMPT="{PROMPT}"' in script
    return re.findall(r"^qktrace (.*)", script.replace("$PROMPT", PROMPT), re.MULTILINE)


def printed_by(command):
    result = CliRunner().invoke(main, shlex.split(command, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_readmes_and_the_tutorials_commands_and_python_run_on_a_tiny_model(
    gpt2, tmp_path, monkeypatch, capsys
):
    def shrunk(text):
        sizes = " ".join(
            f"--{name} {value}" for name, value in tiny.WITH_TOKEN_FEATURES.items() if value is not True
        )
        names = {"distilbert/distilgpt2": str(gpt2.model), PROMPT: tiny.PROMPT, "3.10": "2.1", "L3:": "L1:"}
        for real, small in (
            names | {"--out dicts/": f"{sizes} --out dicts/", "view ": "view --no-browser "}
        ).items():
            text = text.replace(real, small)
        return text

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Server, "run", lambda server: server._socket.close())
    for page in FIRST_PAGES:
        assert all(printed_by(shrunk(command)) for command in commands(page))
    for page in [*FIRST_PAGES, "docs/how-to/steer.md", "docs/reference/file-formats.md"]:
        capsys.readouterr()
        exec(shrunk("\n".join(blocks(page, "python"))), {})
        assert capsys.readouterr().out, page


@pytest.mark.pretrained
@pytest.mark.parametrize("page", FIRST_PAGES)
@pytest.mark.sampled(1)
def test_the_output_that_they_show_is_what_the_real_model_gives(page, tmp_path, monkeypatch):
    """A shown line is the start of a printed one. Its numbers may differ in their last digits."""

    def words_and_numbers(line):
        number = r"[-+]?\d+\.\d+(?:e-\d+)?|\d+(?=%)"
        return " ".join(re.sub(number, "#", line).split()), list(map(float, re.findall(number, line)))

    monkeypatch.chdir(tmp_path)
    untrained = [
        command for command in commands(page) if not re.match("view|train|.*--dictionaries", command)
    ]
    printed = list(map(words_and_numbers, "".join(map(printed_by, untrained)).splitlines()))
    for line in filter(None, "".join(blocks(page, "text")).splitlines()):
        words, numbers = words_and_numbers(line)
        alike = [found[: len(numbers)] for text, found in printed if text.startswith(words)]
        assert pytest.approx(numbers, rel=0.07, abs=0.01) in alike, line


@pytest.mark.pretrained
@pytest.mark.parametrize("page", ["docs/how-to/study-a-task.md", "docs/reference/circuits.md"])
def test_the_python_that_needs_real_words_runs_as_it_is_written(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_the_worked_example_is_the_engines():
    rows = re.findall(r"^\|.*\|$", (ROOT / "docs" / "method.md").read_text(encoding="utf-8"), re.MULTILINE)
    keys, *queries = (
        torch.tensor([list(map(float, pair)) for pair in re.findall(r"\((\S+), (\S+)\)", row)])
        for row in (rows[0], *rows[2:4])
    )
    cells = [[float(cell.strip(" *")) for cell in row.split("|")[2:5]] for row in rows[2:4]]
    assert score_terms(torch.cat(queries), keys, 1.0).tolist() == cells


def test_the_tutorial_runs_on_a_tiny_model(gpt2, tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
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
    """A line that this would have to lose is a program that no longer works."""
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
