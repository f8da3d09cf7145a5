"""sae_lens's TopK SAE with a training step that touches only the active features.

The stock step makes six dense products with a d_sae x d_in matrix. Only the first, which finds the
top k, has to be dense; the others are sums over k rows. The loss and its gradients are the same.
"""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sae_lens import TopKTrainingSAE
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor
from torch.nn.functional import embedding_bag


def weighted_rows(
    table: Float[Tensor, "row d"], rows: Int[Tensor, "batch k"], weights: Float[Tensor, "batch k"]
) -> Float[Tensor, "batch d"]:
    return embedding_bag(rows, table, per_sample_weights=weights, mode="sum")


def _sum_by_feature(
    vectors: Float[Tensor, "batch d"],
    features: Int[Tensor, "batch k"],
    weights: Float[Tensor, "batch k"],
    d_sae: int,
) -> Float[Tensor, "d_sae d"]:
    """The transpose of `weighted_rows`: for each feature, the weighted sum over the tokens that chose it."""
    ordered, order = features.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(d_sae, device=features.device))
    tokens = order // features.shape[1]
    return embedding_bag(tokens, vectors, starts, per_sample_weights=weights.flatten()[order], mode="sum")


class _Selected(torch.autograd.Function):
    """Gives `values`, the chosen entries of `x @ W_enc + b_enc`, their gradients without a dense product."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, features: Tensor, x: Tensor, W_enc: Tensor, b_enc: Tensor
    ) -> Tensor:
        ctx.save_for_backward(features, x, W_enc)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, Tensor, Tensor, Tensor]:
        (grad,), (features, x, W_enc) = grads, ctx.saved_tensors
        d_sae = W_enc.shape[1]
        grad_x = weighted_rows(W_enc.detach().T.contiguous(), features, grad)
        grad_b = grad.new_zeros(d_sae).index_add_(0, features.flatten(), grad.flatten())
        return None, None, grad_x, _sum_by_feature(x.detach(), features, grad, d_sae).T, grad_b


class SparseTopKTrainingSAE(TopKTrainingSAE):
    """For sae_lens's default settings: features compete by pre-activation times decoder norm."""

    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        x = self.process_sae_in(step_input.sae_in)
        with torch.no_grad():
            norms = self.W_dec.norm(dim=-1)
            hidden_pre = torch.addmm(self.b_enc, x, self.W_enc).mul_(norms)
            top, features = hidden_pre.topk(self.cfg.k, sorted=False)
            feature_acts = torch.zeros_like(hidden_pre).scatter_(1, features, top.relu())
        # Stock sae_lens multiplies by the decoder norm and divides by it again, so no gradient goes there.
        values = _Selected.apply(top / norms[features], features, x, self.W_enc, self.b_enc).relu()
        sae_out = weighted_rows(self.W_dec, features, values) + self.b_dec
        error = step_input.sae_in - sae_out
        losses = {
            "mse_loss": error.square().sum(-1).mean(),
            "auxiliary_reconstruction_loss": self._revival_loss(
                x, error.detach(), norms, step_input.dead_neuron_mask
            ),
        }
        return TrainStepOutput(
            sae_in=step_input.sae_in,
            sae_out=sae_out,
            feature_acts=feature_acts,
            hidden_pre=hidden_pre,
            loss=sum(losses.values()),
            losses=losses,
        )

    def _revival_loss(
        self,
        x: Float[Tensor, "batch d_in"],
        error: Float[Tensor, "batch d_in"],
        norms: Float[Tensor, "d_sae"],
        is_dead: Bool[Tensor, "d_sae"] | None,
    ) -> Float[Tensor, ""]:
        """sae_lens's auxiliary loss, in which dead features rebuild the error, on their columns alone."""
        if is_dead is None or not is_dead.any():
            return x.new_zeros(())
        dead = is_dead.nonzero()[:, 0]
        k_aux = x.shape[-1] // 2
        pre = x @ self.W_enc.T.index_select(0, dead).T + self.b_enc[dead]
        if len(dead) > k_aux:
            chosen = (pre.detach() * norms[dead]).topk(k_aux, sorted=False).indices
            pre = pre * torch.zeros_like(pre).scatter_(1, chosen, 1.0)
        loss = (pre @ self.W_dec.index_select(0, dead) - error).square().sum(-1).mean()
        return self.cfg.aux_loss_coefficient * min(len(dead) / k_aux, 1.0) * loss
