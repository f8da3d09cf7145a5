"""What the docs tell a user to run is run, and what they list and link to is there."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest
import tiny
import write_reference
from click.testing import CliRunner

import attribution
import graphs
from attribution.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.pretrained
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_readmes_commands_and_the_docs_python_run_as_they_are_written(tmp_path, monkeypatch, capsys):
    """Only the dictionaries are smaller than a user's."""
    monkeypatch.chdir(tmp_path)
    attribution.train("distilbert/distilgpt2", "dicts/distilgpt2", tokens=1000, width=256, k=8, context=32)
    script = "".join(blocks("README.md", "sh"))
    prompt = re.search(r'PROMPT="(.*)"', script)[1]
    for line in re.findall(r"^qktrace (?!train|view)(.*)", script, re.MULTILINE):
        result = CliRunner().invoke(main, shlex.split(line.replace("$PROMPT", prompt), comments=True))
        assert result.exit_code == 0, result.output
    for page in (
        "README.md",
        "docs/guide.md",
        "docs/steering.md",
        "docs/tasks.md",
        "docs/circuits.md",
        "docs/file-formats.md",
    ):
        capsys.readouterr()
        exec("\n".join(blocks(page, "python")), {})
        assert capsys.readouterr().out, page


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
