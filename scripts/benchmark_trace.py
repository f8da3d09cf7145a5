"""Every edge of a prompt: qktrace's closed form against batched autograd, in one run.

    python scripts/benchmark_trace.py [--dictionaries DIR]

Both sides start from the same components and end with the same matrices, one a block. The baseline
is the usual method: Hugging Face's block with its attention pattern and norm denominators detached,
and one vectorised backward pass for each batch of targets. Without --dictionaries, the first
run trains and caches some for GPT-2 small. A feature that is active at several positions saves the closed
form some work, so the number of distinct targets is printed too.
"""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

import attribution

MODEL = "openai-community/gpt2"
PROMPT = "I always loved visiting Aunt Sally. Whenever I was feeling sad, Aunt"
TOLERANCE = 1e-4  # of a block's largest edge


def frozen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    scores = query.detach() @ key.detach().mT * scaling
    pattern = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf).softmax(-1)
    return (pattern @ value).transpose(1, 2), None


def frozen_norm(norm: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    is_layer_norm = isinstance(norm, torch.nn.LayerNorm)
    x = inputs[0] - inputs[0].mean(-1, keepdim=True) if is_layer_norm else inputs[0]
    variance = x.detach().square().mean(-1, keepdim=True)
    gain = norm.weight * (variance + (norm.eps if is_layer_norm else norm.variance_epsilon)).rsqrt()
    return x * gain + norm.bias if is_layer_norm else x * gain


def frozen_pass(model: Any, token_ids: list[int]) -> list[tuple[Tensor, Tensor]]:
    """Each block's input and output, joined by autograd."""
    ends: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(frozen_norm))
            elif hasattr(module, "mlp"):
                hooks.enter_context(module.register_forward_hook(lambda _, i, o: ends.append((i[0], o))))
        embedded = model.get_input_embeddings()(torch.tensor([token_ids], device=model.device))
        model.base_model(inputs_embeds=embedded.requires_grad_(), use_cache=False)
    return ends


def stacked(run: attribution.Run, layer: int, names: list[str]) -> tuple[Tensor, Tensor]:
    """The named components' vectors and positions."""
    components = run.components(layer)
    vectors = torch.stack([components[name] for name in names])
    return vectors, torch.tensor([int(name.split("@")[1]) for name in names], device=vectors.device)


def autograd_edges(
    ends: tuple[Tensor, Tensor], sources: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor], batch: int
) -> Tensor:
    x, y = ends
    by_position = [sources[0][sources[1] == position] for position in range(x.shape[1])]
    columns = []
    for readings, positions in zip(targets[0].split(batch), targets[1].split(batch), strict=True):
        seeds = y.new_zeros(len(readings), *y.shape)
        seeds[torch.arange(len(readings)), 0, positions] = readings
        gradients = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(seeds)
        columns.append(torch.cat([own @ gradients[:, 0, p].T for p, own in enumerate(by_position)]))
    return torch.cat(columns, dim=1)


def timed(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dictionaries", type=Path)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    folder = options.dictionaries or user_cache_path("qktrace") / "benchmark" / "gpt2"
    if options.dictionaries is None and not folder.exists():
        attribution.train(MODEL, folder, k=32, device=options.device)

    tracer = attribution.Tracer.load(folder, device=options.device)
    manifest, run = tracer.dictionaries.manifest, tracer.run(options.prompt)
    if manifest is None:
        raise SystemExit(f"{folder} has no manifest: give dictionaries that `qktrace train` wrote")
    layers = range(manifest.model.n_layers)
    ours = [run.edges(layer) for layer in layers]
    sources = [stacked(run, layer, ours[layer].sources) for layer in layers]
    targets = [stacked(run, layer + 1, ours[layer].targets) for layer in layers]
    device = ours[0].weights.device

    AttentionInterface.register("frozen", frozen_attention)
    model = AutoModelForCausalLM.from_pretrained(
        manifest.model.name, dtype="float32", attn_implementation="frozen"
    )
    ends = frozen_pass(model.to(device).requires_grad_(False), run.token_ids)

    def baseline(layer: int, batch: int) -> Tensor:
        return autograd_edges(ends[layer], sources[layer], targets[layer], batch)

    # The baseline gets its best batch size, and the two sides take turns so that drift hits both.
    trials = {size: timed(partial(baseline, layers[-1], size), device) for size in (16, 32, 64, 128, 256)}
    batch = min(trials, key=trials.__getitem__)
    difference = max(
        float((baseline(layer, batch) - ours[layer].weights).abs().max() / ours[layer].weights.abs().max())
        for layer in layers
    )
    if not difference < TOLERANCE:
        raise SystemExit(f"the two methods differ by {difference:.1e} of a block's largest edge")
    work: dict[str, Callable[[], object]] = {
        "closed form": lambda: [run.edges(layer) for layer in layers],
        f"autograd, {batch} targets a batch": lambda: [baseline(layer, batch) for layer in layers],
        "a whole default trace": lambda: tracer.trace(options.prompt),
        "a whole unpruned trace": lambda: tracer.trace(options.prompt, max_nodes=None),
    }
    rounds = [[timed(each, device) for each in work.values()] for _ in range(options.repeats)]
    seconds = [statistics.median(column) for column in zip(*rounds, strict=True)]

    print(f"{manifest.model.name}, k={manifest.settings.k}, {len(run.token_ids)} tokens, float32")
    print(f"{device}, {platform.machine()}, {os.cpu_count()} cores; medians of {options.repeats} rounds")
    distinct = len(
        {name if "error" in name else name.split("@")[0] for layer in ours for name in layer.targets}
    )
    n_edges = sum(int(layer.weights.count_nonzero()) for layer in ours)
    print(f"{sum(len(layer.targets) for layer in ours):,} targets ({distinct:,} distinct), {n_edges:,} edges")
    print(f"largest difference between the methods: {difference:.1e} of a block's largest edge")
    for name, value in zip(work, seconds, strict=True):
        print(f"{name:32}{value:8.2f} s")
    ratios = ", ".join(f"{times[1] / times[0]:.1f}" for times in rounds)
    print(f"closed form is {seconds[1] / seconds[0]:.1f} times faster (by round: {ratios})")


if __name__ == "__main__":
    main()
