"""How closely qktrace's sums match a real model in float32.

    python -m scripts.benchmarks.exactness DICTIONARIES [DICTIONARIES ...] [--device DEVICE]

The right-hand sides come from Hugging Face's own forward pass on the CPU, with eager attention. Each figure
is the worst over the prompt, and the first three are relative to the sum of the sizes of what was added up.

Without biases, a score in layer 0 or at the sink is one term. Nothing is added up there, and where the
score is near zero the model's own float32 dot product has lost its leading digits. Those are listed apart.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

import attribution
from scripts.prompts import SALLY


@dataclass(frozen=True)
class Errors:
    components: float  # a position's components against its residual
    conservation: float  # the parts of a target's edges, and its constant, against its reading
    scores: float  # QK terms against the score
    lone_terms: float  # a score's only term against it: relative, or absolute if the term is below 1
    attention: float  # the softmax of the terms' sums against the pattern: an absolute difference


LIMITS = Errors(1e-5, 1e-5, 1e-5, 1e-5, 0.01)


def reference(
    name: str, token_ids: list[int]
) -> tuple[list[Tensor], list[Tensor], tuple[Tensor, ...], Tensor]:
    """The model's residuals x_0..x_L, scores, patterns and last logits."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    eager = sys.modules[type(model).__module__].eager_attention_forward
    stream: list[Tensor] = []
    scores: list[Tensor] = []
    patterns: list[Tensor] = []

    def recording(
        module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, scaling: float, **more: Any
    ) -> Any:
        shared = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        scores.append((query @ shared.mT * scaling)[0])
        mask = torch.full_like(scores[-1][0], -torch.inf).triu(1)
        output, pattern = eager(module, query, key, value, mask, scaling=scaling, **more)
        patterns.append(pattern[0])
        return output, pattern

    AttentionInterface.register("recording", recording)
    model.set_attn_implementation("recording")
    blocks = [module for module in model.modules() if hasattr(module, "mlp")]
    final_norm = [module for module in model.modules() if "Norm" in type(module).__name__][-1]
    with ExitStack() as hooks, torch.no_grad():
        for module in [*blocks, final_norm]:
            hooks.enter_context(
                module.register_forward_pre_hook(lambda _, x: stream.append(x[0][0].double()))
            )
        logits = model(torch.tensor([token_ids])).logits[0, -1].double()
    if isinstance(final_norm, torch.nn.LayerNorm):
        stream = [x - x.mean(-1, keepdim=True) for x in stream]
    return stream, scores, tuple(patterns), logits


def gap(addends: Any, total: Any) -> float:
    """How far the addends, along the first axis, are from their total, relative to their sizes."""
    addends = np.asarray(addends, dtype=np.float64)
    return float(np.linalg.norm(addends.sum(0) - np.asarray(total)) / np.linalg.norm(np.abs(addends).sum(0)))


def measure(folder: Path, prompt: str = SALLY, device: str = "cpu") -> Errors:
    tracer = attribution.Tracer.load(folder, device=device, bos=True)
    graph, run = tracer.trace(prompt, max_nodes=None), tracer.run(prompt)
    stream, scores, patterns, logits = reference(graph.provenance.model, graph.token_ids)
    positions = range(len(graph.token_ids))

    vectors: dict[str, Tensor] = {}
    components = []
    for layer, x in enumerate(stream):
        of_layer = {name: vector.cpu() for name, vector in run.components(layer).items()}
        vectors = of_layer | vectors  # a feature reads by its first decoder
        components += [
            gap([v.numpy() for n, v in of_layer.items() if n.endswith(f"@{p}")], x[p]) for p in positions
        ]

    incoming = defaultdict(list)
    for edge in graph.edges():
        incoming[edge.target].append(edge.residual + edge.mlp + sum(edge.heads.values()))
    conservation = []
    for node in (node for node in graph.nodes() if node.kind in ("feature", "error", "logit")):
        if node.kind == "logit":
            value = logits[int(node.name.removeprefix("logit:"))] - logits.mean()
        else:
            value = vectors[node.name].double() @ stream[node.layer][node.position]
        conservation.append(gap([*incoming[node.name], node.dropped, node.constant], value))

    sums, lone, attention = [], [0.0], []
    for layer, (own_scores, pattern) in enumerate(zip(scores, patterns, strict=True)):
        for head, query in np.ndindex(len(pattern), len(positions)):
            row = [run.qk(f"{layer}.{head}", query, key).values for key in range(query + 1)]
            for terms, score in zip(row, own_scores[head, query].tolist(), strict=False):
                if np.count_nonzero(terms) > 1:
                    sums.append(gap(terms.ravel(), score))
                else:
                    lone.append(abs(terms.sum() - score) / max(abs(terms.sum()), 1))
            rebuilt = torch.tensor([terms.sum() for terms in row]).softmax(0)
            attention.append(float((rebuilt - pattern[head, query, : query + 1]).abs().max()))
    # numpy's maximum, unlike Python's, does not pass over a NaN.
    return Errors(*(float(np.max(errors)) for errors in (components, conservation, sums, lone, attention)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dictionaries", type=Path, nargs="+")
    parser.add_argument("--prompt", default=SALLY)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print("".join(f"{name:>14}" for name in vars(LIMITS)))
    passed = True
    for folder in options.dictionaries:
        errors = astuple(measure(folder, options.prompt, options.device))
        print("".join(f"{error:14.1e}" for error in errors), "", folder, flush=True)
        passed &= all(error <= limit for error, limit in zip(errors, astuple(LIMITS), strict=True))
    if not passed:
        raise SystemExit(f"an error is over its limit: {LIMITS}")


if __name__ == "__main__":
    main()
