"""Finding what makes a model object compute otherwise than its weights say.

The engine reads weights and never calls the model, so it would pass over an adapter or a patch in silence.
"""

import copy
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

MERGE = "merge any adapter into the weights first, as peft's merge_and_unload() does"

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")  # a backward hook changes no activation
_HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
_RECORDING = "transformers.utils.output_capturing"  # its hooks stay after output_hidden_states=True
_OWN_PACKAGES = ("torch", "transformers", "attribution")
# The functions that a model's source in transformers calls by name.
_STEPS = re.compile(r"rotate_half|apply_rotary_pos_emb|repeat_kv|eager_attention_forward|create_\w*mask")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


def uncompiled(module: Any) -> Any:
    """The module inside what torch.compile returned, or else the module itself."""
    while isinstance(module, nn.Module) and "_orig_mod" in module._modules:
        module = module._orig_mod
    return module


def parts(module: nn.Module, with_wrappers: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """The model and each module in it, by the names that they have when nothing is compiled."""
    for name, part in module.named_modules(remove_duplicate=False):
        if with_wrappers or "_orig_mod" not in part._modules:
            yield ".".join(step for step in name.split(".") if step != "_orig_mod"), part


def is_dispatched(part: nn.Module) -> bool:
    """Whether accelerate has wrapped its `forward`, only to bring tensors to its device."""
    hook = vars(part).get("_hf_hook")
    return all(type(one) is AlignDevicesHook for one in getattr(hook, "hooks", [hook]))


def _runs_its_own_forward(part: nn.Module) -> bool:
    forward: Any = part.forward
    while hasattr(forward, "_torchdynamo_orig_callable"):
        forward = forward._torchdynamo_orig_callable
    if is_dispatched(part) and isinstance(forward, partial):
        forward = part._old_forward
    return forward == MethodType(type(part).forward, part) and not _is_patched(type(part).forward)


def _is_patched(function: Any) -> bool:
    """Whether a function, or one that it wraps, was written outside the libraries. Its name may hide that."""
    while inspect.isfunction(function):
        if function.__globals__.get("__name__", "").split(".")[0] not in _OWN_PACKAGES:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def is_users_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) != _RECORDING


def check_forwards(module: nn.Module) -> None:
    """Refuses a patched `forward`, and functions of the user's in place of transformers' own."""
    for name, part in parts(module):
        if not _runs_its_own_forward(part):
            raise ValueError(
                f"{name or 'the model'} has a forward of its own in place of transformers', and the graph "
                f"would ignore it: load the model again without that change, or {MERGE}"
            )
        if vars(part).get("is_causal") is False and "vision" not in name:
            raise ValueError(
                f"{name} has is_causal=False, and graphs are of causal attention: set it to True"
            )
    _check_functions(uncompiled(module))


def _check_functions(module: Any) -> None:
    kernel = module.config.get_text_config()._attn_implementation
    source = vars(sys.modules[type(module.base_model).__module__])
    functions = {f"the function {name}": source[name] for name in source if _STEPS.fullmatch(name)}
    functions[f"the attention function {kernel!r}"] = ALL_ATTENTION_FUNCTIONS.get(kernel)
    for name, function in functions.items():
        if isinstance(function, partial) or _is_patched(function):
            raise ValueError(
                f"{name} is not transformers' own, and the graph would ignore the difference: undo that patch"
            )


def check_modules(module: nn.Module) -> None:
    """Refuses a module of another class than the one that the model's config puts in its place."""
    config = copy.deepcopy(uncompiled(module).config)
    with torch.device("meta"):
        as_built = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    expected = {_in_any_block(name): type(part) for name, part in as_built.named_modules() if name}
    for name, part in parts(module):
        found = type(part)
        wanted = expected.get(_in_any_block(name), found)
        is_activation = wanted.__module__ in _ACTIVATIONS and found.__module__ in _ACTIVATIONS
        is_no_dropout = (wanted, found) == (nn.Dropout, nn.Identity)
        if found is not wanted and not is_activation and not is_no_dropout:
            raise ValueError(
                f"{name} is a {found.__module__}.{found.__name__} in place of the model's own "
                f"{wanted.__name__}, and the graph would ignore the difference: put the original back, or "
                f"{MERGE}"
            )


def _in_any_block(name: str) -> str:
    """Users drop and repeat blocks without changing the config."""
    return re.sub(r"\.\d+", ".0", name)


def private_copy(module: Any, configs: dict[int, Any] | None = None) -> Any:
    """It is uncompiled, with no dropout or user's hooks, and with eager attention, which shows the pattern.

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
            vars(result)[name]._experts_implementation = "eager"
    for name, child in original._modules.items():
        result._modules[name] = None if child is None else private_copy(child, configs)
    for kind in _HOOKS:
        hooks = getattr(original, kind).items()
        setattr(result, kind, OrderedDict(hook for hook in hooks if not is_users_hook(hook[1])))
    result.training = False
    forward = vars(result).pop("forward", None)
    if is_dispatched(original) and isinstance(forward, partial):
        result._old_forward = MethodType(type(result).forward, result)
        result.forward = partial(forward.func, result)
    return result
