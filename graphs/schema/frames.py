"""Results as pandas DataFrames, and as tables in a notebook. pandas is imported on first use."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from graphs.schema.tokens import printable

if TYPE_CHECKING:
    import pandas
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

Record = TypeVar("Record")

_SHOWN_ROWS = 40
_SHOWN_COLUMNS = 40


def _cells(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A record's columns. A record or a mapping inside it gives a column for each of its own entries."""
    if is_dataclass(value):
        entries = {field.name: getattr(value, field.name) for field in fields(value) if field.name[0] != "_"}
    elif isinstance(value, Mapping):
        entries = dict(value)
    else:
        yield name, value
        return
    for key, inner in entries.items():
        is_its_name = key == "name" and name  # so that a term's `query` holds that component's name
        yield from _cells(inner, name if is_its_name else f"{name}_{key}" if name else key)


def frame(records: Iterable[Any], columns: Iterable[str] = ()) -> "pandas.DataFrame":
    """A row for each record. `columns` are for when there is none."""
    import pandas

    rows = [dict(_cells(record)) for record in records]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=list(columns))


def as_html(table: "pandas.DataFrame") -> str:
    """The table with its text escaped, and its dollars out of MathJax's reach."""
    shown = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
    text = shown.to_html(max_cols=_SHOWN_COLUMNS, na_rep="")
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{text}</div>'


class Records(list[Record]):
    """A list of results, which also converts to a pandas DataFrame and shows as a table in a notebook."""

    def __init__(self, records: Iterable[Record] = (), of: type[Record] | None = None) -> None:
        super().__init__(records)
        self._of: Any = of

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        """So that a result which holds some can be read from a file."""
        from pydantic_core.core_schema import list_schema, no_info_after_validator_function

        (of,) = get_args(source)
        return no_info_after_validator_function(partial(cls, of=of), list_schema(handler.generate_schema(of)))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each record. A term's components and an edge's heads each get columns of their own."""
        return frame(self, [field.name for field in fields(self._of)] if self._of else ())

    def _repr_html_(self) -> str:
        more = f"<p>The first {_SHOWN_ROWS} of {len(self):,} rows.</p>" if len(self) > _SHOWN_ROWS else ""
        return as_html(Records(self[:_SHOWN_ROWS], self._of).to_pandas()) + more


class ShownAsTables:
    """A result that a notebook shows as a table of its numbers, and one for each of its lists of records."""

    def _repr_html_(self) -> str:
        facts = {}
        tables = []
        for name, value in _cells(self):
            if isinstance(value, list) and value and is_dataclass(value[0]):
                tables.append(f"<p><b>{html.escape(name)}</b></p>{Records(value)._repr_html_()}")
            else:
                facts[name] = value
        return (as_html(frame([facts]).T.set_axis(["value"], axis=1)) if facts else "") + "".join(tables)
