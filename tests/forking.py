"""Other processes as forks of the test's own, which spares each of them ten seconds of imports."""

import multiprocessing
import os
import subprocess
import sys
import threading
from functools import partial
from tempfile import TemporaryFile

import pytest
import tiny
import torch
from torch.distributed import run as launcher
from tqdm import tqdm

from attribution import cli

# tqdm's own lock is shared between forks, so one that is killed as it draws would hold it for ever.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0


def forked(work):
    """Does the work in a fork, and gives its exit code and output as `subprocess.run` does."""
    if tiny.DEVICE != "cpu":
        pytest.skip("a fork cannot use its parent's GPU")

    def redirected():
        torch.set_num_threads(1)  # a pool of threads does not survive a fork
        os.dup2(output.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w", 1), os.fdopen(2, "w", 1)
        work()

    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        process = multiprocessing.get_context("fork").Process(target=redirected)
        process.start()
        process.join(600)
        process.terminate()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(work, process.exitcode, output.read(), errors.read())


@pytest.fixture
def torchrun(tmp_path, monkeypatch, is_thorough):
    """Runs the command, or a script, in two processes in `tmp_path`. `--all-cases` starts each one afresh."""
    if tiny.DEVICE != "cpu":
        pytest.skip("two processes would need two GPUs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]

    def run(*arguments, script=None):
        if is_thorough:
            program = [script] if script else ["-m", cli.__name__]
            command = [sys.executable, "-m", launcher.__name__, *options, *program, *arguments]
            return subprocess.run(command, capture_output=True, text=True, timeout=600)
        program = ["--start-method=fork", "--run-path", script or cli.__path__[0]]
        return forked(partial(launcher.main, [*options, *program, *map(str, arguments)]))

    return run
