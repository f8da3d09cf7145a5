"""What only a real GPU can show. These run with `pytest --device cuda`."""

from dataclasses import replace

import pytest
import tiny
import torch
import torch.distributed as dist
from comparing import assert_identical, assert_same_graph
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, GPT2Config

import attribution
from attribution import Tracer
from attribution.models.out_of_memory import REMEDY
from dictionaries.distributed import join_world

pytestmark = [
    pytest.mark.skipif(tiny.DEVICE == "cpu", reason="they need a GPU, and --device cuda"),
    pytest.mark.filterwarnings("ignore:on this prompt"),
]
LONG = [0, *torch.randint(1, tiny.VOCABULARY, (999,), generator=torch.Generator().manual_seed(0)).tolist()]


@pytest.fixture(scope="module")
def wide():
    """Large enough for its activations to outweigh the allocator's rounding."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=tiny.VOCABULARY, n_layer=4, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config).eval().to(tiny.DEVICE)
    return {"model": model, "tokenizer": tiny.tokenizer()}


def test_the_blocks_run_on_the_gpu(each):
    devices = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
                devices.add(args[0].device.type)
            return function(*args, **(kwargs or {}))

    tracers = each.tracer, each.writer, Tracer.load(each.dictionaries)
    with Watching():
        for tracer in tracers:
            tracer.run(tiny.PROMPT).edges(1)
    assert devices == {tiny.DEVICE}


def test_a_graph_is_the_cpus_and_each_device_verifies_the_others(gpt2):
    tracers = [Tracer.load(gpt2.dictionaries, dtype="float64", device=d) for d in ("cpu", tiny.DEVICE)]
    graphs = [tracer.trace(tiny.PROMPT, max_nodes=60) for tracer in tracers]
    assert_same_graph(*graphs)
    for tracer, graph in zip(tracers, reversed(graphs), strict=True):
        assert tracer.verify(graph, ablations=5).passed


def test_a_trace_is_the_same_each_time_and_whatever_the_setting_of_tf32(wide):
    tracer = Tracer.load(**wide)
    graph = tracer.trace(LONG[:100], max_nodes=200)
    x = torch.randn(512, 512, device=tiny.DEVICE)
    exact = x @ x
    torch.set_float32_matmul_precision("high")
    try:
        assert (x @ x - exact).abs().max() > 1e-3
        again = tracer.trace(LONG[:100], max_nodes=200)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_identical(again, graph)


@pytest.mark.parametrize("memory_gb", [0.3, 1.0])
def test_a_trace_keeps_to_its_budget(wide, memory_gb):
    tracer = Tracer.load(**wide, memory_gb=memory_gb)
    tracer.trace(LONG[:10])
    loaded = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tracer.trace(LONG)
    assert 0.05e9 < torch.cuda.max_memory_allocated() - loaded < memory_gb * 1e9


def test_running_out_of_memory_says_what_to_do_and_leaves_the_tracer_usable(wide):
    tracer = Tracer.load(**wide)
    tracer.trace(LONG[:10])
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 20e6) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError) as error:
            tracer.trace(LONG)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert error.value.__notes__ == [REMEDY]
    assert tracer.verify(tracer.trace(LONG[:10]), ablations=0).passed


@pytest.mark.parametrize(
    "elsewhere", [("model.layers.1", "model.layers.2"), ("lm_head", "model.embed_tokens")]
)
def test_a_model_on_the_gpu_the_host_and_the_disk_gives_the_same_graph(setups, tmp_path, elsewhere):
    setup = setups("qwen3")
    parts = ["embed_tokens", "norm", "rotary_emb", *(f"layers.{i}" for i in range(tiny.N_LAYERS))]
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], 0)
    places |= zip(elsewhere, ("cpu", "disk"), strict=True)
    model = AutoModelForCausalLM.from_pretrained(
        setup.model, dtype=torch.float64, device_map=places, offload_folder=tmp_path
    )
    tracer = Tracer.load(setup.dictionaries, model=model)
    graph = tracer.trace(tiny.PROMPT, max_nodes=60)
    assert tracer._model.device.type == "cuda"
    assert_same_graph(graph, setup.tracer.trace(tiny.PROMPT, max_nodes=60))
    assert tracer.verify(graph, ablations=5).passed


def test_training_in_a_group_of_one_sends_its_sums_through_nccl(gpt2, tmp_path, monkeypatch):
    """A world of one skips its collectives, so these are made to run all the same."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        with join_world(torch.device("cuda")) as world:
            x = torch.rand(3, 5, device="cuda")
            summed = x.clone().T
            replace(world, size=2).all_sum(summed)
            assert torch.equal(summed, x.T)
        monkeypatch.setattr(type(world), "_collective", lambda _, operation, *given: operation(*given))
        manifest = attribution.train(gpt2.model, tmp_path / "dicts", **tiny.WITH_TOKEN_FEATURES)
    finally:
        dist.destroy_process_group()
    assert all(quality.variance_explained > 0 for quality in manifest.quality)
