"""The examples in the manual's pages, and a way to run them in this process."""

import json
import re
import shlex
from pathlib import Path
from string import Template

from click.testing import CliRunner

from attribution.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOK = ROOT / "docs" / "tutorial.ipynb"
# What $PROMPT is on a page that does not set it.
PROMPT = "The ferry stopped at Port Ellery before noon. Tourists rarely visit Port"


def blocks(page):
    """Each fenced block's language and text, or each code cell of a notebook."""
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return [("python", "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def examples(page):
    """In order, each Python block as its text, and each shell command as its words, variables filled in."""
    variables = {"PROMPT": PROMPT}
    for language, code in blocks(page):
        if language == "python":
            yield code
        elif language in ("sh", "bash", "shell"):
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(Template(line).substitute(variables), comments=True)
                if words and re.match(r"\w+=", words[0]):
                    variables.update(word.removesuffix(";").split("=", 1) for word in words)
                elif words:
                    yield words


def printed_by(words):
    assert words[0] == "qktrace", f"{shlex.join(words)} is no command of ours: list it in CANNOT_RUN"
    result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
    return result.stdout
