"""What the benchmarks of the engine share: their dictionaries, and a way to time that cancels drift."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import attribution
from scripts.benchmarks import shapes
from scripts.prompts import GPT2

SHAPE_TOKENS = 24_000  # a random model's dictionaries mean nothing, however long they train


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument(
        "--dictionaries", type=Path, help="by default, quick ones for GPT-2 small, trained once"
    )
    result.add_argument("--shape", choices=shapes.SHAPES, help="a random model in place of GPT-2 small")
    result.add_argument("--model", default=GPT2, help="another model, with --no-dictionaries")
    result.add_argument("--device", default="cpu")
    result.add_argument("--repeats", type=int, default=5)
    return result


def add_tracer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", default="float32", help="of the weights")
    parser.add_argument("--no-dictionaries", action="store_true", help="trace the model alone")


def model(options: argparse.Namespace) -> str:
    return shapes.saved(options.shape, options.device) if options.shape else options.model


def dictionaries(options: argparse.Namespace) -> Path:
    if options.model != GPT2:
        raise SystemExit("--model is for --no-dictionaries: dictionaries name their own model")
    folder = options.dictionaries or shapes.FOLDER / (options.shape or "gpt2")
    if options.dictionaries is None and not folder.exists():
        tokens = SHAPE_TOKENS if options.shape else None
        attribution.train(model(options), folder, tokens=tokens, k=32, device=options.device)
    print_machine(options)
    return folder


def print_machine(options: argparse.Namespace) -> None:
    on_gpu = torch.device(options.device).type == "cuda"
    print(
        f"{torch.cuda.get_device_name(options.device) if on_gpu else options.device}, {platform.machine()}, "
        f"{os.cpu_count()} cores, torch {torch.__version__}; medians of {options.repeats} rounds"
    )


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
