"""A cache of the hub's, on a machine with no network. huggingface_hub and sae_lens run as they are."""

import pytest
from huggingface_hub import constants

COMMIT = 40 * "a"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Gives the folder that a repository's files go in."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def folder(repository):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(COMMIT)
        return root / "snapshots" / COMMIT

    return folder
