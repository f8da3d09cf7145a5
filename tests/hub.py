"""A cache of the hub's, on a machine with no network. huggingface_hub and sae_lens run as they are."""

from functools import partial
from hashlib import sha1

import pytest
from huggingface_hub import constants


def snapshot_folder(cache, repository, revision="main"):
    """The folder that a repository's files go in."""
    root = cache / f"models--{repository.replace('/', '--')}"
    commit = sha1(revision.encode()).hexdigest()
    (root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    return root / "snapshots" / commit


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Gives `snapshot_folder`, for an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return partial(snapshot_folder, tmp_path / "hub")
