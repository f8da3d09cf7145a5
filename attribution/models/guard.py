"""Noticing that a user's model object has changed since it was loaded."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
import xxhash
from torch import Tensor, nn

from attribution.inputs.arguments import scalar
from attribution.models.fingerprint import bytes_of
from attribution.models.hooks import check_hooks
from attribution.models.inspection import check_forwards, parts, uncompiled
from attribution.models.out_of_memory import noting_remedy
from attribution.models.torch_settings import own_settings

# What training loops and generation set, and which changes no logit.
_IDLE_SETTINGS = ("_", "use_cache", "pad_token_id", "output_", "return_dict", "architectures", "dtype")
_IDLE_ATTRIBUTES = ("_", "training", "gradient_checkpointing", "max_seq_len_cached")


class Watch:
    """One model's turns: calls from several threads run one at a time, each after a check of the model."""

    def __init__(self, module: nn.Module | None) -> None:
        """There is no `module` where qktrace loaded the model, since nobody else can then change it."""
        self._module = module
        self._as_loaded = {} if module is None else _state(module)
        self._lock = threading.RLock()
        self._depth = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._module,)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A call within another is not checked again."""
        with self._lock, own_settings(), torch.inference_mode(False), torch.no_grad():
            if self._module is not None and not self._depth:
                self._check(self._module)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _check(self, module: nn.Module) -> None:
        check_forwards(module)
        check_hooks(module)
        now = _state(module)
        changed = [name for name in self._as_loaded | now if self._as_loaded.get(name) != now.get(name)]
        if changed:
            more = f", and {len(changed) - 1:,} more" if len(changed) > 1 else ""
            raise ValueError(
                f"the model has changed since it was loaded ({changed[0]}{more}): load it again. If it has "
                "dictionaries from before the change, pass allow_other_weights=True"
            )


def settings_of(module: nn.Module) -> str:
    """All but the weights that decides what the model computes, as text."""
    return repr(_state(module, with_weights=False))


def _state(module: nn.Module, with_weights: bool = True) -> dict[str, object]:
    """By name, all that decides what the model computes."""
    signature = cache(_signature)  # tied weights are read once
    config = uncompiled(module).config.get_text_config()
    state: dict[str, object] = {
        f"config.{key}": repr(value)
        for key, value in vars(config).items()
        if not key.startswith(_IDLE_SETTINGS)
    }
    for name, part in parts(module):
        state[name] = type(part)
        for key, value in () if isinstance(part, nn.Dropout) else vars(part).items():
            if isinstance(value, float | int | None) and not key.startswith(_IDLE_ATTRIBUTES):
                state[f"{name}.{key}"] = value
        # Some rotations rewrite their buffers as the model runs.
        buffers = {} if re.search("dynamic|longrope", str(vars(part).get("rope_type"))) else part._buffers
        for key, tensor in ((part._parameters if with_weights else {}) | buffers).items():
            state[f"{name}.{key}"] = None if tensor is None else signature(tensor)
            if with_weights and tensor is not None:  # a device decides no more than the rounding
                state[f"{name}.{key}.device"] = tensor.device
    return state


def _signature(tensor: Tensor) -> tuple[object, ...]:
    """It reads the values, because torch's count of in-place changes misses those made through `.data`.

    A GPU's weights would take too long to copy for each call, so a fixed mix of each row stands for them.
    """
    values = tensor.detach()
    if values.is_meta:  # it is offloaded
        values = torch.empty(0)
    elif not values.is_cpu and values.ndim == 2:
        values = values @ torch.arange(1, values.shape[1] + 1, device=values.device).cos().to(values.dtype)
    return tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(bytes_of(values))


Method = TypeVar("Method", bound=Callable[..., Any])


def uses_model(method: Method) -> Method:
    """Runs it in a turn of `self._model`, with Python's own numbers in place of numpy's and torch's."""

    @wraps(method)
    def call(self: Any, *given: Any, **named: Any) -> Any:
        with self._model.watch.turn(), noting_remedy():
            return method(self, *map(scalar, given), **{name: scalar(value) for name, value in named.items()})

    return cast(Method, call)
