"""Running with torch's default settings, whatever the user has chosen for their own code."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turns off TF32 and bfloat16 in float32 products. torch has two ways to ask for them."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses to answer once the backends have been set one by one
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.fp32_precision = "none"  # which inherits the value, as it may have before
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


class _ProcessSettings:
    """Those that all threads share. The first call to start sets them, and the last to end puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._undo.enter_context(_full_precision())
                self._undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            self._calls += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._undo.close()


_PROCESS = _ProcessSettings()


@contextmanager
def own_settings() -> Iterator[None]:
    """No autocast and no TF32, with new tensors in float32 and on the CPU. It is a decorator too."""
    with _PROCESS, ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
