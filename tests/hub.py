"""A cache of the hub's, on a machine with no network. huggingface_hub and sae_lens run as they are."""

from functools import partial

import pytest
from huggingface_hub import constants

COMMIT = 40 * "a"


def snapshot_folder(cache, repository):
    """The folder that a repository's files go in."""
    root = cache / f"models--{repository.replace('/', '--')}"
    (root / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(COMMIT)
    return root / "snapshots" / COMMIT


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Gives `snapshot_folder`, for an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return partial(snapshot_folder, tmp_path / "hub")
