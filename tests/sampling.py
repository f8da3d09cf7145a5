"""Which cases a default run takes, so that it stays short. `--all-cases` takes them all.

A test that crosses the tiny models with cases of its own gets every case, but not with every model. The files
that check the engine against its oracles take a model of every family, and the others take one model.
A test that is marked `sampled(n)` gets n of its cases. Each test has its own fixed choice, by a hash, so a
file's tests take many models and kinds of dictionary between them.
"""

import zlib
from collections import defaultdict

import pytest

# The fixtures that go through the tiny models.
MODELS = {
    "each",
    "plain",
    "family",
    "with_tokens",
    "transcoded",
    "transcoded_once",
    "mixture",
    "other_family",
}
WITH_EVERY_FAMILY = {
    "test_edges",
    "test_effects",
    "test_experts",
    "test_families",
    "test_models",
    "test_other_families",
    "test_patch",
    "test_qk",
    "test_runner",
    "test_transcoders",
    "test_writes",
}


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case, and the stress tests in full")


@pytest.fixture
def is_thorough(request):
    return request.config.getoption("--all-cases")


def model_of(item):
    """Its name, which starts with its family. It is empty for a test that does not go through the models."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return " ".join(value for name, value in params.items() if name in MODELS)


def covering(items):
    """Few of one test's items, among which each case occurs, and as many models as its file takes."""

    def shown_by(item):
        case = repr([value for name, value in item.callspec.params.items() if name not in MODELS])
        return {case, model_of(item).split()[0]} if item.path.stem in WITH_EVERY_FAMILY else {case}

    shown = {item: shown_by(item) for item in items}
    missing = set().union(*shown.values())
    while missing:
        yield (best := max(items, key=lambda item: len(shown[item] & missing)))
        missing -= shown[best]


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not model_of(item))  # so that few of xdist's processes train every model
    if config.getoption("--all-cases"):
        return
    by_test = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        by_test[item.path, item.originalname].append(item)
    left_out = set()
    for cases in by_test.values():
        chosen = list(covering(cases)) if model_of(cases[0]) else cases
        if marker := cases[0].get_closest_marker("sampled"):
            chosen = chosen[: marker.args[0]]
        left_out |= set(cases) - set(chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
