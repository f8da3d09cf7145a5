"""Which cases a default run takes, so that it stays short. `--all-cases` takes them all.

A test that crosses the tiny models with cases of its own gets every case, but not with every model. The files
that check the engine against its oracles take every model, and the others take a few.
A test that is marked `sampled(n)` gets n of its cases. Each test has its own fixed choice, by a hash.
"""

import zlib
from collections import defaultdict

import pytest

# The fixtures that go through the tiny models.
MODELS = {"each", "plain", "family", "with_tokens", "transcoded"}
WITH_EVERY_MODEL = {
    "test_edges",
    "test_effects",
    "test_families",
    "test_models",
    "test_qk",
    "test_runner",
    "test_writes",
}
FEW_MODELS = 5


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case, and the stress tests in full")


@pytest.fixture
def is_thorough(request):
    return request.config.getoption("--all-cases")


def covering(items):
    """Few of one test's items, among which each case occurs, and as many models as its file takes."""

    def side(item, is_model):
        return repr(
            [(name, value) for name, value in item.callspec.params.items() if (name in MODELS) == is_model]
        )

    models = list(dict.fromkeys(side(item, True) for item in items))
    n_models = len(models) if items[0].path.stem in WITH_EVERY_MODEL else FEW_MODELS
    missing = {*models[:n_models], *(side(item, False) for item in items)}
    sides = {item: {side(item, True), side(item, False)} for item in items}
    while missing:
        yield (best := max(items, key=lambda item: len(sides[item] & missing)))
        missing -= sides[best]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-cases"):
        return
    by_test = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if hasattr(item, "callspec") or item.get_closest_marker("sampled"):
            by_test[item.path, item.originalname].append(item)
    left_out = set()
    for cases in by_test.values():
        crosses_models = hasattr(cases[0], "callspec") and MODELS & cases[0].callspec.params.keys()
        chosen = list(covering(cases)) if crosses_models else cases
        if marker := cases[0].get_closest_marker("sampled"):
            chosen = chosen[: marker.args[0]]
        left_out |= set(cases) - set(chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
