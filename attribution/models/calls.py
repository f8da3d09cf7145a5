"""What every public method that uses a model does first."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from attribution.arguments import scalar
from attribution.shortage import noting_remedy

Method = TypeVar("Method", bound=Callable[..., Any])


def uses_model(method: Method) -> Method:
    """Runs it in a turn of `self._model`, with Python's own numbers in place of numpy's and torch's."""

    @wraps(method)
    def call(self: Any, *given: Any, **named: Any) -> Any:
        with self._model.watch.turn(), noting_remedy():
            return method(self, *map(scalar, given), **{name: scalar(value) for name, value in named.items()})

    return cast(Method, call)
