"""Running the command line as a user would."""

import json
import shlex
import shutil

import pytest
from click.testing import CliRunner

from attribution.cli import main


@pytest.fixture(scope="session")
def unpruned_file(setups, tmp_path_factory):
    setups("gpt2").graph.save(path := tmp_path_factory.mktemp("unpruned") / "g.h5")
    return path


@pytest.fixture
def qktrace(gpt2, unpruned_file, tmp_path, monkeypatch):
    """Runs a command in a folder with `model`, `dicts` and `g.h5`, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(gpt2.model)
    (tmp_path / "dicts").symlink_to(gpt2.dictionaries)
    shutil.copy(unpruned_file, "g.h5")

    def run(command, code=0):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code:
            assert not result.stdout
            return result.stderr
        return json.loads(result.stdout) if "--json" in command else result.stdout

    return run
