"""The model's own forward pass, by transformers, which the engine's is checked against."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attribution.models.model import Model
from attribution.models.transformer import working_dtype

_PIECE = 2**21  # weights that are upcast at a time
_PRODUCTS_AND_NORMS = functional.linear, functional.layer_norm, torch.addmm, Tensor.matmul, Tensor.__matmul__


@dataclass(frozen=True)
class Reference:
    stream: Sequence[Float[Tensor, "position d_model"]]  # x_0..x_L, not centred
    attention: Mapping[tuple[int, int, int], Float[Tensor, "key"]]  # by (layer, head, query)
    logits: Float[Tensor, "kept vocabulary"]


def _upcast(x: Any) -> Any:
    return x.to(working_dtype(x.dtype)) if isinstance(x, Tensor) and x.is_floating_point() else x


class _Upcasting(TorchFunctionMode):
    """Runs a half-precision model in float32, one weight at a time. Other operations upcast by themselves."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and args[1].dtype != working_dtype(args[1].dtype):
            x, weight = args[:2]
            bias = args[2] if args[2:] else None
            # Not by the engine's own product, which this pass is there to check.
            pieces = weight.split(max(1, _PIECE // weight.shape[1]))
            products = [functional.linear(_upcast(x), _upcast(piece)) for piece in pieces]
            return torch.cat(products, dim=-1) + (0 if bias is None else bias)
        if function in _PRODUCTS_AND_NORMS:
            args = list(map(_upcast, args))
            kwargs = {key: _upcast(x) for key, x in (kwargs or {}).items()}
        result = function(*args, **(kwargs or {}))
        return _upcast(result) if function is functional.embedding else result


def reference_pass(
    model: Model,
    tokens: Int[Tensor, "position"],
    logits_at: Int[Tensor, "kept"],
    rows: Sequence[tuple[int, int, int]] = (),
) -> Reference:
    """`rows` are the (layer, head, query) whose attention is wanted."""
    stream: list[Tensor] = []
    attention: dict[tuple[int, int, int], Tensor] = {}

    def keep_stream(block: Any, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
        output = output[0] if isinstance(output, tuple) else output
        stream.extend(x[0].to(model.device) for x in ([output] if stream else [inputs[0], output]))

    def keep_rows(layer: int, heads: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        for row in (row for row in rows if row[0] == layer):
            attention[row] = output[1][0, row[1], row[2]].to(model.device, copy=True)

    with ExitStack() as hooks, torch.no_grad(), _Upcasting():
        for layer, block in enumerate(model.transformer.blocks.modules):
            heads = next(part for part in block.children() if type(part).__name__.endswith("Attention"))
            hooks.enter_context(block.register_forward_hook(keep_stream))
            hooks.enter_context(heads.register_forward_hook(partial(keep_rows, layer)))
        # accelerate would move a tensor of positions to the first device, and the last one is indexed by it.
        logits = model.module(tokens[None], use_cache=False, logits_to_keep=logits_at.tolist()).logits[0]
    if not stream:  # there are no blocks
        stream.append(model.module.get_input_embeddings()(tokens).detach().to(model.dtype))
    return Reference(stream, attention, logits.to(model.device))
