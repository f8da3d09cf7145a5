"""Which heads matter: gradients against the twins give a short list, and real patching ranks it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import Gradients
from attribution.engine.writes import sink_values
from attribution.interventions.variants import Donor, Variants, attention_row
from graphs.schema.names import Head, Triple
from graphs.schema.why import LEAST_LOOK

_SPARE = range(2, 15)  # heads on the short list, beyond those that are asked for
_OF_DIRECT = 0.4  # of its direct effect is the least that a head is expected to have
_OPPOSING = 0.2  # of the first head's effect
_NEAR_BEST = 0.25  # of the best key's effect


class Effects(NamedTuple):
    """As in `WhyHead`."""

    patched: float = 0.0
    effect: float = 0.0
    direct: float = 0.0
    through_mlps: float = 0.0


@dataclass(frozen=True)
class PatchedHeads:
    leading: dict[Triple, Effects]  # in order of rank
    together: float
    all_heads: float
    opposing: dict[str, float]


def patch_heads(
    variants: Variants, gradients: Gradients, donors: Sequence[Donor], top: int, allowance: float
) -> PatchedHeads:
    """Heads are ranked by how far each takes the question towards its value on the twins."""
    forward = variants.forward
    n_blocks = variants.n_blocks
    if not (n_blocks and donors):
        return PatchedHeads({}, 0.0, 0.0, {})
    value = variants.objective.total(forward.stream(variants.objective.depth))
    sign = 1 if value >= torch.stack([donor.value for donor in donors]).mean() else -1

    def falls(masks: Tensor) -> Float[Tensor, "run"]:
        return value - torch.stack([variants.patched(donor, masks) for donor in donors]).mean(0)

    changes = [_change(forward, donors, layer) for layer in range(n_blocks)]
    by_query = sign * torch.stack([(gradients.z[layer] * z).sum(-1) for layer, z in enumerate(changes)])
    estimates = by_query.sum(-1)
    outputs = variants.objective.outputs
    read = range(
        outputs[0].position, 1 + max(node.position for node in outputs)
    )  # an answer may have several
    reading = gradients.real[variants.objective.depth]
    by_position = [
        torch.stack(
            [_read(forward, layer, reading[p, None], slice(p, p + 1), z) for layer, z in enumerate(changes)]
        )
        for p in read
    ]
    direct = torch.stack(by_position).sum(0)
    # Where later heads make up for a head, its gradient is a small difference of large parts.
    short = _short_list(variants, donors, estimates.maximum(_OF_DIRECT * sign * direct), top, allowance)
    short = list(dict.fromkeys([*short, Head(*divmod(int(estimates.argmin()), estimates.shape[1]))]))
    masks = torch.zeros(len(short), *estimates.shape, dtype=torch.bool, device=estimates.device)
    masks[range(len(short)), *zip(*short, strict=True)] = True
    patched = dict(zip(short, falls(masks).tolist(), strict=True))
    ranked = sorted(short, key=lambda head: -sign * patched[head])
    leading = [head for head in ranked[:top] if sign * patched[head] > 0]
    chosen = masks[[short.index(head) for head in leading]].any(0)
    together, all_heads = falls(torch.stack([chosen, torch.ones_like(chosen)])).tolist()

    by_mlps = _read_by_later_mlps(forward, gradients, variants.objective.depth)
    found = {}
    for head in leading:
        is_direct = sign * float(direct[head]) >= _OF_DIRECT * sign * patched[head]
        at = read[int(torch.stack([sign * own[head] for own in by_position]).argmax())]
        look = _look(
            forward, gradients, donors, head, at if is_direct else int(by_query[head].argmax()), sign
        )
        readings = gradients.real[variants.objective.depth], by_mlps[head.layer]
        parts = (
            float(_read(forward, head.layer, r, slice(None), changes[head.layer])[head.number])
            for r in readings
        )
        found[look] = Effects(patched[head], sign * float(estimates[head]), *parts)
    is_opposed = -sign * patched[ranked[-1]] > _OPPOSING * abs(patched[ranked[0]])
    return PatchedHeads(
        found, together, all_heads, {str(ranked[-1]): patched[ranked[-1]]} if is_opposed else {}
    )


def _change(
    forward: ForwardPass, donors: Sequence[Donor], layer: int
) -> Float[Tensor, "head position d_head"]:
    """Each head's `z`, less its mean on the twins."""
    z = forward.block_pass(layer).attention.z
    change = torch.zeros_like(z)
    for donor in donors:
        change[donor.start :] += z[donor.start :] - donor.z[layer][0]
    return change.transpose(0, 1) / len(donors)


def _short_list(
    variants: Variants,
    donors: Sequence[Donor],
    estimates: Float[Tensor, "layer head"],
    top: int,
    allowance: float,
) -> list[Head]:
    """The heads of highest estimate that the allowance pays for."""
    n_layers, n_heads = estimates.shape
    ranked = [Head(*divmod(i, n_heads)) for i in estimates.flatten().argsort(descending=True).tolist()]
    one_pass = sum(variants.cost(donor.start) for donor in donors)
    found = ranked[: top + _SPARE.start]
    for head in ranked[len(found) : top + _SPARE.stop]:
        if sum(1 - layer / n_layers for layer, _ in found) * one_pass < allowance:
            found.append(head)
    return found


def _look(
    forward: ForwardPass, gradients: Gradients, donors: Sequence[Donor], head: Head, query: int, sign: int
) -> Triple:
    """The key that the head takes its effect from. Of those that give much, one that it attends to."""
    at = forward.block_pass(head.layer).attention
    gradient = gradients.z[head.layer][head.number, query]
    resting = sink_values(at)[head.number]
    rows, taken = [], []
    for heads in (at.heads, *(d.heads[head.layer] if query >= d.start else at.heads for d in donors)):
        rows.append(attention_row(forward, heads, Triple(head, query, query)).flatten())
        taken.append(
            rows[-1] * ((heads.value[..., head.number, : query + 1, :] - resting) @ gradient).flatten()
        )
    by_key = sign * (taken[0] - torch.stack(taken[1:]).mean(0))
    by_key[: min(query, forward.first_position)] = -torch.inf
    is_seen = (rows[0] >= LEAST_LOOK) & (by_key >= _NEAR_BEST * by_key.max())
    by_key = by_key.where(is_seen if is_seen.any() else rows[0] > 0, -torch.inf)
    return Triple(head, query, int(by_key.argmax()) if by_key.isfinite().any() else query)


def _read_by_later_mlps(
    forward: ForwardPass, gradients: Gradients, depth: int
) -> list[Float[Tensor, "position d_model"]]:
    """By layer: the part of the gradient of what its heads write that comes through the MLPs' inputs."""
    total = torch.zeros_like(forward.residuals[0])
    found = []
    for layer in reversed(range((depth + 1) // 2)):
        block = forward.block(layer)
        after = total
        if 2 * layer + 2 <= depth:
            of_output = gradients.real[2 * layer + 2]
            if block.parallel:
                total = total + block.mlp.backward(forward.block_pass(layer).mlp, of_output[None])[0][0]
            else:
                after = total = total + gradients.real[2 * layer + 1] - of_output
        found.append(after)
    return found[::-1]


def _read(
    forward: ForwardPass,
    layer: int,
    reading: Float[Tensor, "row d_model"],
    rows: slice,
    change: Float[Tensor, "head position d_head"],
) -> Float[Tensor, "head"]:
    """What a reading of the stream at some positions finds in each head's change, to first order."""
    attention = forward.block(layer).attention
    of_raw = attention.post_norm.backward(forward.block_pass(layer).attention.raw[rows], reading[None])[0]
    return (attention.split(attention.output.transposed(of_raw)).transpose(0, 1) * change[:, rows]).sum(
        (1, 2)
    )
