"""The fixtures are in plugins, which only a process that runs tests takes the time to import."""

import gc
import os

import pytest

pytest_plugins = ["sampling"]
FIXTURES = ["setups", "transcoded", "browsing", "commands", "forking", "hub"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the engine runs")


def pytest_configure(config):
    os.environ["QKTRACE_TEST_DEVICE"] = config.getoption("--device")
    if config.getoption("--device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the tests that name no device would take a GPU
    if not config.getoption("numprocesses", None):  # xdist's first process only hands the tests out
        gc.disable()
        pytest.register_assert_rewrite(*FIXTURES)
        for name in FIXTURES:
            config.pluginmanager.import_plugin(name)


def pytest_collection_finish():
    """The libraries' millions of objects stay for good, and the collector need never go through them."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
