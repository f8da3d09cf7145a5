"""Running a block again on a changed residual. Positions before the change keep their keys and values."""

from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.models.attention import TILE_QUERIES
from attribution.models.forward import finish, project


def batch_size(run: Activations) -> int:
    """How many changed copies of the prompt fit in one chunk of the memory budget."""
    model, n = run.model, len(run.token_ids)
    one_copy = run.budget.passes // max(1, model.n_layers) + model.dtype.itemsize * (
        2 * n * model.transformer.blocks.sizes.mlp_pre
        + 3 * n * model.n_heads * min(n, TILE_QUERIES)
        + 3 * model.vocabulary.size
    )
    return max(1, run.budget.chunk // one_copy)


def rerun_block(
    run: Activations, layer: int, x: Float[Tensor, "batch last d_model"]
) -> Float[Tensor, "batch last d_model"]:
    """x_{layer + 1} at the prompt's last positions, from x_layer there."""
    block, n = run.model.transformer.blocks[layer], len(run.token_ids)
    heads = project(block, x, run.positions[n - x.shape[1] :], n)
    return finish(block, x, heads.behind(run.block_pass(layer).heads, n - x.shape[1])).output
