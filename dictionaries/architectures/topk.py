"""A TopK training step that touches only the active features, for any number of layers at once.

The stock step makes six dense products with a width x d_model matrix. Only the first, which finds the
top k, has to be dense; the others are sums over k rows. After that, the cost is in passes over memory,
so each weight's gradient is written once, with the dead features' part added in place.

Features are numbered through all layers: feature `i` of layer `j` is `j * width + i`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sae_lens import TopKTrainingSAE, TrainingSAE
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor
from torch.nn.functional import embedding_bag

from dictionaries.products import product, rounded
from dictionaries.storage.manifest import Precision

_SPARSE_AUXK = 8  # with fewer dead features than this many times those chosen, dense products are faster


def top_k_activations(pre: Float[Tensor, "... width"], k: int) -> Float[Tensor, "... width"]:
    top, features = pre.topk(k, sorted=False)
    return torch.zeros_like(pre).scatter(-1, features, top.relu())


def _sum_by_row(
    vectors: Float[Tensor, "n d"], rows: Int[Tensor, "n k"], weights: Float[Tensor, "n k"], n_rows: int
) -> Float[Tensor, "row d"]:
    """For each row, the weighted sum of the vectors that chose it."""
    ordered, order = rows.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(n_rows, device=rows.device))
    chosen, weights = order // rows.shape[1], weights.detach().flatten()[order]
    return embedding_bag(
        chosen, vectors.detach().contiguous(), starts, per_sample_weights=weights, mode="sum"
    )


class _Gathered(torch.autograd.Function):
    """Gives a table its gradient from `result`, which was made of its `rows`. Also returns its dead rows.

    A table that `reads` gave the products `table[rows] . other`; one that writes, the sums of
    `other * table[rows]`. Either gradient is an outer product of `other` and the result's, summed by row.
    """

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, result: Tensor, rows: Tensor, other: Tensor, dead: Tensor, reads: bool
    ) -> Any:
        ctx.save_for_backward(rows, other, dead)
        ctx.reads, ctx.n_rows = reads, len(table)
        return result.clone(), table.index_select(0, dead)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (rows, other, dead), (grad, grad_dead) = ctx.saved_tensors, grads
        vectors, weights = (other, grad) if ctx.reads else (grad, other)
        summed = _sum_by_row(vectors, rows, weights, ctx.n_rows).index_add_(0, dead, grad_dead)
        return summed, grad, None, None, None, None


def decode(
    table: Float[Tensor, "row d"],
    rows: Int[Tensor, "n k"],
    weights: Float[Tensor, "n k"],
    dead: Int[Tensor, "dead"],
) -> tuple[Float[Tensor, "n d"], Float[Tensor, "dead d"]]:
    """Weighted sums of the table's rows, and its `dead` rows."""
    sums = embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")
    return _Gathered.apply(table, sums, rows, weights.detach(), dead, False)


def _read(
    encoders: Float[Tensor, "row d"],
    offsets: Float[Tensor, "row"],
    x: Float[Tensor, "n d"],
    rows: Int[Tensor, "n k"],
    found: Float[Tensor, "n k"],
    dead: Int[Tensor, "dead"],
) -> tuple[Float[Tensor, "n k"], Float[Tensor, "dead d"]]:
    """The pre-activations that were `found` at `rows`, with their gradients, and the `dead` encoders."""
    pre = found + offsets.index_select(0, rows.flatten()).view_as(found)
    return _Gathered.apply(encoders, pre, rows, x, dead, True)


@dataclass(frozen=True)
class Selection:
    values: Float[Tensor, "layer batch k"]  # what the winners' decoder rows are multiplied by
    features: Int[Tensor, "layer batch k"]  # counted within their layer
    scores: Float[Tensor, "layer batch width"]  # what all features competed by, without gradients
    dead: Int[Tensor, "dead"]  # ascending
    _inputs: Float[Tensor, "layer batch d_model"]
    _dead_encoders: Float[Tensor, "dead d_model"]
    _offsets: Float[Tensor, "feature"]
    _norms: Float[Tensor, "feature"]

    def activations(self) -> Float[Tensor, "layer batch width"]:
        top = self.scores.gather(2, self.features).relu()
        return torch.zeros_like(self.scores).scatter_(2, self.features, top)

    def auxk_loss(
        self, errors: Float[Tensor, "layer batch d_model"], dead_decoders: Float[Tensor, "dead d_model"]
    ) -> Float[Tensor, ""]:
        """sae_lens's AuxK loss, in which the top half-d_model of a layer's dead rebuild its error."""
        loss, k_aux = errors.new_zeros(()), errors.shape[2] // 2
        counts = (self.dead // self.scores.shape[2]).bincount(minlength=len(errors)).tolist()
        tables = (self.dead, self._dead_encoders, dead_decoders)
        for layer, of_layer in enumerate(
            zip(*(t.split(counts) if len(counts) > 1 else [t] for t in tables), strict=True)
        ):
            if counts[layer]:
                missed = self._rebuilt(layer, k_aux, *of_layer) - errors[layer].detach()
                loss = loss + min(counts[layer] / k_aux, 1.0) * missed.square().sum(-1).mean()
        return loss

    def _rebuilt(self, layer: int, k: int, dead: Tensor, encoders: Tensor, decoders: Tensor) -> Tensor:
        scores = self.scores[layer].index_select(1, dead % self.scores.shape[2])
        x, offsets, norms = self._inputs[layer], self._offsets[dead], self._norms[dead]
        if len(dead) > _SPARSE_AUXK * k:
            top, rows = scores.topk(k, sorted=False)
            pre = _read(encoders, offsets, x, rows, top / norms[rows], dead[:0])[0]
            return decode(decoders, rows, pre, dead[:0])[0]
        products = x @ encoders.T
        pre = scores / norms + offsets + (products - products.detach())
        if len(dead) > k:
            pre = pre * torch.zeros_like(pre).scatter_(1, scores.topk(k, sorted=False).indices, 1.0)
        return pre @ decoders


def select(
    x: Float[Tensor, "layer batch d_model"],
    encoders: Float[Tensor, "layer width d_model"],
    b_enc: Float[Tensor, "layer width"],
    b_dec: Float[Tensor, "layer d_model"],
    norms: Float[Tensor, "layer width"] | None,
    k: int,
    is_dead: Bool[Tensor, "feature"] | None,
    precision: Precision = "float32",
) -> Selection:
    """Each layer's top k by `(encoders . (x - b_dec) + b_enc) * norms`. Contiguous `encoders` are fastest.

    Stock sae_lens multiplies by the decoder norm and divides by it again, so no gradient goes to `norms`.
    """
    n_layers, width = b_enc.shape
    dead = b_enc.new_empty(0, dtype=torch.long) if is_dead is None else is_dead.nonzero()[:, 0]
    with torch.no_grad():
        inputs = x - b_dec[:, None]
        by_layer = [
            product(centred, rounded(rows, precision)) for centred, rows in zip(inputs, encoders, strict=True)
        ]
        scores = (by_layer[0][None] if n_layers == 1 else torch.stack(by_layer)).add_(b_enc[:, None])
        top, features = (scores if norms is None else scores.mul_(norms[:, None])).topk(k, sorted=False)
        rows = (features + width * torch.arange(n_layers, device=x.device)[:, None, None]).flatten(0, 1)
        norms = (torch.ones_like(b_enc) if norms is None else norms).flatten()
    # Both biases reach a pre-activation as one offset a feature. These are zero, and carry its gradient.
    offsets = (b_enc - (encoders.detach() @ b_dec[..., None])[..., 0]).flatten()
    offsets = offsets - offsets.detach()
    found = top.flatten(0, 1) / norms[rows]
    pre, dead_encoders = _read(encoders.flatten(0, 1), offsets, inputs.flatten(0, 1), rows, found, dead)
    return Selection(
        pre.relu().view_as(features), features, scores, dead, inputs, dead_encoders, offsets, norms
    )


class SparseTrainingSAE(TrainingSAE):
    """What sae_lens asks of an architecture whose `training_forward_pass` works out every loss itself."""

    precision: Precision = "float32"  # of the product that finds the top k

    def get_coefficients(self) -> dict[str, float]:
        return {}

    def calculate_aux_loss(self, step_input: TrainStepInput, *_: Tensor, **__: Tensor) -> dict[str, Tensor]:
        losses = self.training_forward_pass(step_input).losses
        return {name: loss for name, loss in losses.items() if name != "mse_loss"}


class SparseTopKTrainingSAE(TopKTrainingSAE):
    """Takes the place of sae_lens's `TopKTrainingSAE`, with the same config, weights and saved form."""

    precision: Precision = "float32"  # of the product that finds the top k

    def initialize_weights(self) -> None:
        super().initialize_weights()
        self.W_enc.data = self.W_enc.data.T.contiguous().T  # feature by feature, as the step goes through it

    def process_state_dict_for_saving(self, state_dict: dict[str, Any]) -> None:
        state_dict["W_enc"] = state_dict["W_enc"].contiguous()

    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        x, cfg = step_input.sae_in.to(self.dtype), self.cfg
        norms = self.W_dec.detach().norm(dim=-1)[None] if cfg.rescale_acts_by_decoder_norm else None
        weights = self.W_enc.T[None], self.b_enc[None], self.b_dec[None] * cfg.apply_b_dec_to_input
        chosen = select(x[None], *weights, norms, cfg.k, step_input.dead_neuron_mask, self.precision)
        written, dead_decoders = decode(self.W_dec, chosen.features[0], chosen.values.squeeze(0), chosen.dead)
        error = x - (out := written + self.b_dec)
        mse = error.square().sum(-1).mean()
        auxk = cfg.aux_loss_coefficient * chosen.auxk_loss(error[None], dead_decoders)
        losses = {"mse_loss": mse, "auxiliary_reconstruction_loss": auxk}
        return TrainStepOutput(x, out, chosen.activations()[0], chosen.scores[0], mse + auxk, losses)
