"""What the benchmarks of the engine share: their dictionaries, and a way to time that cancels drift."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from platformdirs import user_cache_path

import attribution
from scripts.prompts import GPT2


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument(
        "--dictionaries", type=Path, help="by default, quick ones for GPT-2 small, trained once"
    )
    result.add_argument("--device", default="cpu")
    result.add_argument("--repeats", type=int, default=5)
    return result


def dictionaries(options: argparse.Namespace) -> Path:
    folder = options.dictionaries or user_cache_path("qktrace") / "benchmark" / "gpt2"
    if options.dictionaries is None and not folder.exists():
        attribution.train(GPT2, folder, k=32, device=options.device)
    print(
        f"{options.device}, {platform.machine()}, {os.cpu_count()} cores; medians of {options.repeats} rounds"
    )
    return folder


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def in_turns(work: Sequence[Callable[[], object]], repeats: int) -> list[list[float]]:
    """Each piece's seconds by round. They take turns, after one round that is not counted."""
    rounds = [[timed(each) for each in work] for _ in range(repeats + 1)]
    return list(map(list, zip(*rounds[1:], strict=True)))


def ratio(above: Sequence[float], below: Sequence[float], style: str = ".1f") -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):{style}} ({min(ratios):{style}} to {max(ratios):{style}} by round)"
