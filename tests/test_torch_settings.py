"""The user's torch settings and threads change no result, and are left as they were."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import tiny
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from attribution import Circuits, Tracer, train


class Tf32(TorchFunctionMode):
    """Rounds the inputs of products as a GPU would, whenever torch's setting allows that."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        products = (torch.matmul, torch.Tensor.matmul, torch.addmm, nn.functional.linear)
        if function in products and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [x if x is None else x.half().to(x.dtype) for x in args]
        return function(*args, **kwargs or {})


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with Tf32():
            yield
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "tf32": tf32,
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "default device": lambda: torch.device("meta"),
    "no gradients": torch.no_grad,
}


@pytest.fixture(scope="module")
def results(setups, tmp_path_factory):
    def find():
        folder = tmp_path_factory.mktemp("settings") / "dicts"
        manifest = train(setups("llama").model, folder, **tiny.TRAINING)
        tracer = Tracer.load(folder)
        graph = tracer.trace(tiny.PROMPT, max_nodes=40)
        assert tracer.verify(graph, ablations=5).passed
        terms = tracer.qk(graph, "1.1", 4, 2).values.tolist()
        circuit = Circuits.load(setups("llama").model).ov("1.1").positivity()
        return manifest.fingerprint, graph.edges(), terms, tracer.steer(graph, "auto", side="key"), circuit

    return find, find()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.sampled(3)
def test_the_users_torch_settings_change_no_result_and_are_kept(results, setting):
    find, expected = results
    with SETTINGS[setting]():
        assert find() == expected


def test_threads_get_the_same_results_and_leave_the_model_as_it_was():
    model = tiny.model("phi3").train()

    def state():
        parts = [
            (m.training, len(m._forward_hooks), list(map(id, m._buffers.values()))) for m in model.modules()
        ]
        return parts, copy.deepcopy(model.config), model.config._attn_implementation

    before = state()
    tracers = [Tracer.load(model=model, tokenizer=tiny.tokenizer()) for _ in range(2)]
    graph = tracers[0].trace(f"{tiny.PROMPT} {tiny.PROMPT}", max_nodes=15)  # it takes the long rotation
    expected = tracers[0].verify(graph, ablations=3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda tracer: tracer.verify(graph, ablations=3), tracers * 4))
    assert expected.passed and found == [expected] * 8
    assert state() == before
