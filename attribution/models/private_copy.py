"""A copy of a model that shares its weights, so that the user's own modules are never run or written to."""

import copy
from functools import partial
from types import MethodType
from typing import Any

from transformers import PreTrainedConfig

from attribution.models.inspection import is_dispatched, uncompiled


def private_copy(module: Any, configs: dict[int, Any] | None = None) -> Any:
    """It is uncompiled, with no dropout, and with eager attention: other kernels hide the pattern.

    `configs` holds the copies made so far, so that modules which shared a config still do.
    """
    configs = {} if configs is None else configs
    original = uncompiled(module)
    result = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, dict | set):
            vars(result)[name] = copy.copy(value)
        elif isinstance(value, PreTrainedConfig):
            vars(result)[name] = copy.deepcopy(value, configs)
            vars(result)[name]._attn_implementation = "eager"
    for name, child in original._modules.items():
        result._modules[name] = None if child is None else private_copy(child, configs)
    result.training = False
    forward = vars(result).pop("forward", None)
    if is_dispatched(original) and isinstance(forward, partial):
        result._old_forward = MethodType(type(result).forward, result)
        result.forward = partial(forward.func, result)
    return result
