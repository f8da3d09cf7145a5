"""The fixtures are in plugins, which only a process that runs tests takes the time to import."""

import gc

import pytest

pytest_plugins = ["sampling"]
FIXTURES = ["setups", "transcoded", "browsing", "commands", "forking", "hub"]


def pytest_configure(config):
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
