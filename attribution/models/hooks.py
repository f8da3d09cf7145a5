"""Telling a user's hook that only records from one that changes the model's activations.

The engine never calls a hook, so it would pass over a change in silence. Each is therefore tried on a probe.
It is tried as a copy, so that the probe's activations do not end up in what the user has recorded.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from io import IOBase
from logging import Logger
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from attribution.models.families.registry import context_of
from attribution.models.inspection import FORWARD_HOOKS, is_users_hook, parts, private_copy

_PROBE_TOKENS = 64
_LIBRARIES = ("torch", "transformers", "numpy", "builtins")
_REMEDY = "remove the hook. To study its change, make that in the weights, or by steering or patching"


class _Changed(Exception):
    """It says what the hook did."""


def check_hooks(module: nn.Module) -> None:
    """Refuses a hook that returns a value of its own, or that changes its tensors in place."""
    if any(getattr(nn.modules.module, f"_global{kind}") for kind in FORWARD_HOOKS):
        raise ValueError(
            "a hook is registered for all torch modules, and the graph would ignore it: remove it"
        )
    hooked = [
        (name, kind, key, hook)
        for name, part in parts(module, with_wrappers=True)
        for kind in FORWARD_HOOKS
        for key, hook in getattr(part, kind).items()
        if is_users_hook(hook)
    ]
    if not hooked:
        return
    probed = private_copy(module)
    copies: dict[int, Any] = {id(part): probed.get_submodule(name) for name, part in parts(module)}
    for part in list(copies.values()):  # a hook may record on a module
        vars(part).update({name: [*kept] for name, kept in vars(part).items() if type(kept) is list})
    for name, kind, key, hook in hooked:
        getattr(probed.get_submodule(name), kind)[key] = partial(_tried, name, _isolated(hook, copies))
    config = probed.config.get_text_config()
    tokens = torch.arange(min(_PROBE_TOKENS, context_of(config))) % config.vocab_size
    try:
        with torch.enable_grad():  # a hook may ask for its tensor's gradient
            probed(tokens[None].to(probed.device), use_cache=False)
    except _Changed as error:
        raise ValueError(f"{error}, and the graph would ignore that: {_REMEDY}") from None


def _tried(name: str, hook: Callable[..., Any], part: nn.Module, *given: Any) -> None:
    """The last of `given` is what the hook may replace: the output, or before it the input."""
    subject = f"{name or 'the model'} has a hook that"
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
    before = [(tensor._version, tensor.clone()) for tensor in tensors]
    try:
        result = hook(part, *given)
    except Exception as error:
        raise _Changed(
            f"{subject} fails on a probe ({error!r:.100}), so it may change activations"
        ) from error
    now = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
    returned = [leaf for leaf in tree_leaves(result) if leaf is not None]
    is_passed_on = any(_are_same(returned, tree_leaves(own)) for own in (given, given[-1]))
    if result is not None and not is_passed_on:
        raise _Changed(f"{subject} returns a value of its own")
    if not _are_same(now, tensors) or any(
        tensor._version != version or not torch.equal(tensor.nan_to_num(), values.nan_to_num())
        for tensor, (version, values) in zip(tensors, before, strict=True)
    ):
        raise _Changed(f"{subject} changes activations in place")


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == [id(leaf) for leaf in second if leaf is not None]


def _isolated(value: Any, copies: dict[int, Any]) -> Any:
    """A hook, or what it refers to, with its own copy of each thing that it could record into."""
    if id(value) in copies:
        return copies[id(value)]
    own = partial(_isolated, copies=copies)
    if isinstance(value, partial):
        return partial(
            own(value.func), *map(own, value.args), **{k: own(v) for k, v in value.keywords.items()}
        )
    if isinstance(value, MethodType):
        return MethodType(own(value.__func__), own(value.__self__))
    if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, list | dict | set | deque):
        return getattr(own(value.__self__), value.__name__)
    if isinstance(value, FunctionType):
        return _isolated_function(value, copies)
    if isinstance(value, nn.Parameter | type | ModuleType | IOBase | Logger):
        return value
    if isinstance(value, RemovableHandle):  # a hook may remove itself
        return RemovableHandle(OrderedDict())
    if type(value) is tuple:
        return tuple(map(own, value))
    if isinstance(value, Tensor):
        found = value.detach().clone()
    elif isinstance(value, list | dict | set | deque) or hasattr(value, "__array_interface__"):
        found = copy.copy(value)
    elif type(value).__module__.partition(".")[0] not in _LIBRARIES and (names := _attributes(value)):
        found = copies[id(value)] = copy.copy(value)
        for name in names if found is not value else ():
            object.__setattr__(found, name, own(getattr(value, name)))
    else:
        return value
    copies[id(value)] = found
    if isinstance(found, dict):
        found.update({key: own(inner) for key, inner in value.items()})
    elif isinstance(found, list):  # its tensors are records so far, which may be many
        found[:] = [inner if isinstance(inner, Tensor) else own(inner) for inner in value]
    return found


def _attributes(value: Any) -> list[str]:
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [name for name in names if hasattr(value, name) and not name.startswith("__")]


def _isolated_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    if str(function.__module__).partition(".")[0] in _LIBRARIES:
        return function
    names = dict(function.__globals__)
    cells = [CellType() for _ in function.__closure__ or ()]
    copies[id(function)] = found = FunctionType(function.__code__, names, closure=tuple(cells))
    names |= {name: _isolated(names[name], copies) for name in _names_in(function.__code__) if name in names}
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        if original != CellType():  # an empty cell is a variable that has no value yet
            cell.cell_contents = _isolated(original.cell_contents, copies)
    found.__defaults__ = tuple(_isolated(value, copies) for value in function.__defaults__ or ())
    found.__kwdefaults__ = _isolated(function.__kwdefaults__, copies)
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
