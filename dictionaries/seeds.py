"""Random numbers that depend on what they are for, not on what was drawn before or by which process."""

import hashlib

import torch


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
