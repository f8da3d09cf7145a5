"""Running a block again on a changed residual. Positions before the change keep their keys and values."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.models.attention import TILE_QUERIES, HeadInputs
from attribution.models.forward import finish, project


def batch_size(run: Activations) -> int:
    """How many changed copies of the prompt fit in one chunk of the memory budget."""
    model, n = run.model, len(run.token_ids)
    one_copy = run.budget.passes // model.n_layers + model.dtype.itemsize * (
        2 * n * model.transformer.blocks.sizes.mlp_pre
        + 3 * n * model.n_heads * min(n, TILE_QUERIES)
        + 3 * model.vocabulary.size
    )
    return max(1, run.budget.chunk // one_copy)


def behind_clean_keys(run: Activations, layer: int, heads: HeadInputs) -> HeadInputs:
    """The inputs of the prompt's last positions, with the earlier positions' keys and values before them."""
    if not (start := len(run.token_ids) - heads.key.shape[-2]):
        return heads
    clean, batch = run.block_pass(layer).heads, len(heads.key)
    key, value = (
        torch.cat([old[:, :start].expand(batch, -1, -1, -1), new], dim=-2)
        for old, new in ((clean.key, heads.key), (clean.value, heads.value))
    )
    return replace(heads, key=key, value=value)


def rerun_block(
    run: Activations, layer: int, x: Float[Tensor, "batch last d_model"]
) -> Float[Tensor, "batch last d_model"]:
    """x_{layer + 1} at the prompt's last positions, from x_layer there."""
    block, n = run.model.transformer.blocks[layer], len(run.token_ids)
    heads = project(block, x, run.positions[n - x.shape[1] :], n)
    return finish(block, x, behind_clean_keys(run, layer, heads)).output
