"""Arguments as users hold them, turned into Python's own values. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from attribution.inputs.limits import check_limit


def scalar(value: Any) -> Any:
    """A numpy or torch value with no axes as a Python one. Anything else stays as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def as_dict(value: Any) -> Any:
    """A pandas series that is indexed by text as a dict. Anything else stays as it is."""
    is_by_text = hasattr(value, "to_dict") and any(isinstance(key, str) for key in value.index)
    return value.to_dict() if is_by_text else value


def listed(values: Any, what: str, most: int) -> list[Any]:
    """The items of a list, a generator, an array or a tensor. One value alone is a list of one."""
    values = scalar(values)
    if isinstance(values, bytes | bytearray | memoryview):
        raise ValueError(f"the {what} are bytes, which would be read as numbers: decode them to text")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    items = list(islice(values, most + 1))  # a generator may never end
    check_limit(len(items), most, what)
    return list(map(scalar, items))


def one_row(values: Any, what: str, most: int) -> list[Any]:
    """As `listed`, but that a batch of one, such as a tensor of shape `[1, n]`, gives its row."""
    items = listed(values, what, most)
    if items and isinstance(items[0], Iterable) and not isinstance(items[0], str | Mapping):
        if len(items) > 1:
            raise ValueError(f"the {what} are a batch of {len(items):,}: give one row of it")
        return one_row(items[0], what, most)
    return items
