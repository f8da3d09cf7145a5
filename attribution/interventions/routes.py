"""Where the change in a head's or an MLP's output comes from: which of its inputs, and which writers.

Nothing here is an estimate. A product's change is split evenly, `d(ab) = mean(a) db + mean(b) da`, and norms,
softmaxes and activations are read through their secants. So the parts add up to the change that is read.
"""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.interventions.batches import Contrasted
from attribution.models.runner import Stream
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.patterns import HeadInputs, Tile, soft_capped
from attribution.models.sublayers.secants import read_softmax_change, secant
from graphs.schema.wiring import SIDES, HeadSide


@dataclass(frozen=True)
class HeadChange:
    readings: list[Stream]  # of the change in the block's input: through the query, the key and the value
    patterns: Float[Tensor, "2 batch query key"]  # on the prompts and on the baselines
    by_key: Float[Tensor, "batch query key"]  # what is read in the change of `A (v[k] - v[0])`


def head_change(
    batch: Contrasted, layer: int, head: int, reading: Float[Tensor, "batch position d_head"]
) -> HeadChange:
    """Takes a reading of the change in one head's `z` back to its block's input."""
    attention = batch.transformer.blocks[layer].attention
    both = [side.heads[layer] for side in (batch.prompt, batch.baseline)]
    query, key, value = (torch.stack([getattr(heads, side)[:, head] for heads in both]) for side in SIDES)
    whole = slice(0, query.shape[-2])
    tile = Tile(HeadInputs(query, key, value), whole, whole, attention.scoring(head))
    scores = tile.scores()
    capped = partial(soft_capped, cap=attention.soft_cap)
    log_patterns = tile.scoring.softmax(tile.masked(scores.clone()), log=True, with_sink=True)
    patterns = log_patterns[..., whole].exp()

    resting = value[..., :1, :].where(
        batch.has_bare_sink[:, None, None], batch.transformer.sink.values[layer][head]
    )
    of_keys = reading @ (value - resting).mT
    of_attention = torch.nn.functional.pad(of_keys.mean(0), (0, log_patterns.shape[-1] - whole.stop))
    of_scores = read_softmax_change(of_attention, *log_patterns)[..., whole] * attention.scale
    if attention.soft_cap is not None:
        of_scores *= secant(capped, *scores)
    of_sides = of_scores @ key.mean(0), of_scores.mT @ query.mean(0), patterns.mean(0).mT @ reading
    inputs = batch.prompt.x[layer], batch.baseline.x[layer]
    readings = [
        attention.norm.read_change(_through_projection(attention, side, head, found, *both), *inputs)
        for side, found in zip(SIDES, of_sides, strict=True)
    ]
    taken = patterns * of_keys
    return HeadChange(readings, patterns, taken[0] - taken[1])


def _through_projection(
    attention: Attention,
    side: HeadSide,
    head: int,
    reading: Tensor,
    prompt: HeadInputs,
    baseline: HeadInputs,
) -> Stream:
    """From a reading of the change in one head's query, key or value to one of the normed input's."""
    n = reading.shape[1]
    by_head = reading.new_zeros(*reading.shape[:2], attention.n_heads, attention.d_head)
    by_head[:, :, head] = reading
    if side != "value":
        by_head = attention.rotation(n).transposed()(by_head, torch.arange(n, device=reading.device))
        by_head = attention.head_norm(side).read_change(
            by_head, prompt.unnormed[side], baseline.unnormed[side]
        )
    return attention.projection(side).transposed(attention.merge(side, by_head))


def mlp_change(batch: Contrasted, layer: int, reading: Stream) -> Stream:
    """Takes a reading of the change in an MLP's write back to its input."""
    block = batch.transformer.blocks[layer]
    sides = batch.prompt, batch.baseline
    passes = [block.mlp.forward(side.mlp_input(layer, block.parallel)) for side in sides]
    return block.mlp.read_change(reading, *passes)


def read_writers(
    batch: Contrasted, readings: Float[Tensor, "reader batch position d_model"]
) -> Float[Tensor, "batch position reader writer"]:
    """What each reading finds in the change of the embeddings, and of each layer's heads and its MLP."""
    prompt = batch.prompt
    baseline = batch.baseline
    found = [torch.einsum("rbpd,bpd->bpr", readings, prompt.x[0] - baseline.x[0])[..., None]]
    for layer, block in enumerate(batch.transformer.blocks):
        attention = block.attention
        raw = (attention.output(side.z[layer].flatten(-2)) for side in (prompt, baseline))
        changes = torch.einsum("bphe,hed->bphd", prompt.z[layer] - baseline.z[layer], attention.w_o)
        found.append(
            torch.einsum("rbpd,bphd->bprh", attention.post_norm.read_change(readings, *raw), changes)
        )
        found.append(
            torch.einsum("rbpd,bpd->bpr", readings, prompt.mlp[layer] - baseline.mlp[layer])[..., None]
        )
    return torch.cat(found, dim=-1)
