"""Published dictionaries under their real names: what is settled before a download, and what loads after."""

import json
import re
import warnings
from importlib.metadata import requires

import numpy as np
import pytest
import tiny
import torch
from oracle import Oracle, StockSaes
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from safetensors.torch import save_file
from test_published import components, stock, write_sparsify
from transformers import AutoConfig

import graphs
from attribution import Tracer
from attribution.models import loading
from dictionaries import Dictionaries
from dictionaries.published import directory, plans, releases

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt", "ignore:.*has no fingerprint")

FIRST = "gemma-scope-2b-pt-res-canonical:layer_[01]/width_16k/*"
SECOND = "gemma-scope-2-1b-pt-res-all:layer_[01]_width_16k_l0_small"


@pytest.fixture
def no_weights(hub_cache, monkeypatch):
    monkeypatch.setattr(releases, "_original", lambda *given: pytest.fail("weights were asked for"))


def test_every_release_gets_a_plan_or_a_refusal_with_a_way_on(no_weights):
    refused = set()
    for release, listed in get_pretrained_saes_directory().items():
        try:
            plan = plans.plan_release(release)
        except ValueError as refusal:
            assert release in str(refusal) and re.search(": (choose|give|use) ", str(refusal)), refusal
            if (advice := re.search("as with '(.*)'$", str(refusal))) is None:
                refused.add(release)
                continue
            plan = plans.plan_release(advice[1])
        places = [entry.output for entry in plan.entries if entry.output is not None]
        assert plan.model and plan.entries and plan.repository == listed.repo_id, release
        assert len(set(places)) == len(places) and plan.source in str(plan), release
        assert all(2**10 <= entry.width <= 2**20 for entry in plan.entries if entry.width), release
    assert refused == {
        *("gpt2-small-resid-mid-v5-32k", "gpt2-small-resid-mid-v5-128k"),  # between attention and the MLP
        *("temporal-sae-gemma-2-2b", "temporal-sae-llama-3.1-8b"),  # with no linear decoder
        "mntss-gemma-2-2b-2.5m-clt-as-per-layer",  # with summed decoders
    }


@pytest.mark.parametrize("loader", ["gemma_2", "gemma_2_transcoder"])
def test_places_from_names_are_those_that_sae_lens_loaders_give(loader):
    config_of = pretrained_sae_loaders.NAMED_PRETRAINED_SAE_CONFIG_GETTERS[loader]
    listed = {
        name: one for name, one in get_pretrained_saes_directory().items() if one.conversion_func == loader
    }
    entries = [(listed[name], entry) for name in listed for entry in directory.entries(name)[::7]]
    assert entries
    for release, entry in entries:
        config = config_of(release.repo_id, release.saes_map[entry.id], device="cpu")
        assert (entry.hook, entry.width) == (
            config.get("hook_name_out") or config["hook_name"],
            config["d_sae"],
        )


def test_a_clash_is_refused_by_the_ids_with_a_pattern_that_works(no_weights):
    pattern = "gemma-scope-2b-pt-res-canonical:layer_*/width_16k/canonical"
    with pytest.raises(ValueError, match=re.escape(f"as with '{pattern}'")):
        Dictionaries.load("gemma-scope-2b-pt-res-canonical")
    (plan,) = Dictionaries.plan(pattern, dtype=torch.bfloat16)
    assert (plan.model, plan.layers) == ("google/gemma-2-2b", list(range(1, 27)))
    assert (plan.download_bytes, plan.memory_bytes) == (26 * 2 * 2304 * 2**14 * 4, 26 * 2 * 2304 * 2**14 * 2)
    assert plan.disk_bytes == plan.download_bytes + plan.memory_bytes
    assert min(entry.l0 for entry in plan.entries) > 50  # the directory says 0, and the paths say more


def test_the_command_prints_a_plan(qktrace, no_weights):
    assert "2 dictionaries for google/gemma-2-2b, in layers 1-2. About 0.6 GB" in qktrace(
        f"evaluate {FIRST} --plan"
    )
    assert qktrace(f"evaluate {FIRST} --plan --json")[0]["layers"] == [1, 2]
    assert "nothing would be fetched" in qktrace("evaluate dicts --plan")


@pytest.mark.parametrize(
    ("release", "model", "other"),
    [
        ("llama_scope_r1_distill", "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "meta-llama/Llama-3.1-8B"),
        ("gemma-scope-9b-it-res", "google/gemma-2-9b-it", "gemma-2-9b,"),
        ("llama-3.1-8b-instruct-andyrdt", "meta-llama/Llama-3.1-8B-Instruct", None),
        ("gpt2-small-res-jb", "gpt2", None),
    ],
)
def test_a_disputed_model_is_never_chosen_silently(release, model, other):
    plan = plans.plan_release(f"{release}:{directory.entries(release)[-1].id}")
    assert plan.model == model
    assert [other in doubt for doubt in plan.warnings] == ([True] if other else [])


def test_short_model_names_resolve_because_transformer_lens_is_held_to_a_version_that_has_them():
    assert any(re.match(r"transformer-lens.*>=4", needed) for needed in requires("qktrace"))
    assert plans.plan_release("pythia-70m-deduped-res-sm").model == "EleutherAI/pythia-70m-deduped"


def test_a_model_that_cannot_be_used_is_refused_before_any_dictionary(
    gpt2, tmp_path, no_weights, monkeypatch
):
    with pytest.raises((OSError, ValueError), match="google/gemma-2-2b"):  # not to be had, as if gated
        Tracer.load(FIRST)
    AutoConfig.for_model("bert").save_pretrained(tmp_path / "bert")
    with pytest.raises(ValueError, match="bert"):
        Tracer.load(FIRST, model=tmp_path / "bert")
    with pytest.raises(ValueError, match="up to layer 21"):
        Tracer.load("gemma-scope-2b-pt-res-canonical:layer_20/width_16k/*", model=gpt2.model)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 2_000_000)
    with pytest.raises(
        ValueError, match=r"would need about .* of memory, .* use --dtype bfloat16, or choose"
    ):
        Tracer.load(FIRST, model=gpt2.model)


def gemma_scope(folder, seed):
    """A JumpReLU SAE in the file of either Gemma Scope, and the same as sae_lens's own object."""
    sae = stock(None, "", "jumprelu", seed)
    folder.mkdir(parents=True)
    if "average_l0" in folder.name:
        np.savez(folder / "params.npz", **{name: value.numpy() for name, value in sae.state_dict().items()})
    else:
        save_file(
            {name.lower(): value for name, value in sae.state_dict().items()}, folder / "params.safetensors"
        )
    return sae


def cached_release(hub_cache, name):
    plan = plans.plan_release(name)
    root = hub_cache(plan.repository)
    return root, {e.output.block: gemma_scope((root / e.file).parent, e.output.block) for e in plan.entries}


@pytest.fixture
def small_first(monkeypatch):
    """sae_lens takes the first Gemma Scope's sizes from names, and the files here are tiny."""
    real = pretrained_sae_loaders.get_gemma_2_config_from_hf
    sizes = {"d_in": tiny.D_MODEL, "d_sae": 12}
    monkeypatch.setattr(
        pretrained_sae_loaders, "get_gemma_2_config_from_hf", lambda *a, **k: real(*a, **k) | sizes
    )


@pytest.mark.parametrize("name", [FIRST, SECOND])
def test_gemma_scope_loads_from_a_full_cache_or_a_folder_with_no_network(
    setups, hub_cache, small_first, name
):
    setup = setups("gemma3")
    root, saes = cached_release(hub_cache, name)
    doubled = {layer: sae.double() for layer, sae in saes.items()}
    expected = Oracle(setup.model, StockSaes(doubled, False), setup.graph.token_ids).by_layer
    fingerprints = set()
    for source in (name, name, root):  # the second load is from the converted copies
        tracer = Tracer.load(source, model=setup.model, dtype="float64")
        torch.testing.assert_close(components(tracer), expected)
        fingerprints.add(tracer.dictionaries.fingerprint)
    assert len(fingerprints) == 1


def test_a_second_load_maps_the_converted_copy_and_reads_no_original(
    gpt2, hub_cache, small_first, monkeypatch
):
    cached_release(hub_cache, FIRST)
    first = Tracer.load(FIRST, model=gpt2.model, dtype="bfloat16")
    monkeypatch.setattr(releases, "_original", lambda *given: pytest.fail("the original was read again"))
    second = Tracer.load(FIRST, model=gpt2.model, dtype="bfloat16")
    torch.testing.assert_close(components(second), components(first), rtol=0, atol=0)


def test_a_layers_sae_is_run_only_when_that_layer_is_asked_for(gpt2, monkeypatch):
    tracer = Tracer.load([stock(gpt2.model, f"h.{block}", seed=block) for block in range(3)])
    ran = set()
    kind = type(tracer.dictionaries._saes[0])
    encode = kind.encode
    monkeypatch.setattr(kind, "encode", lambda sae, x: ran.add(sae.cfg.metadata.hook_name) or encode(sae, x))
    tracer.run(tiny.PROMPT).qk("2.1", 8, 3)
    assert ran == {"h.1"}


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "topk layer_norm"])
@pytest.mark.sampled(1)
def test_half_precision_rounds_the_matrices_and_nothing_else(gpt2, tmp_path, architecture):
    sae = stock(gpt2.model, "h.0", architecture)
    sae.save_model(tmp_path / "sae")
    tracer = Tracer.load(tmp_path / "sae", dictionaries_dtype="bfloat16")
    assert {
        name for name, weight in tracer.dictionaries._saes[0].named_parameters() if weight.itemsize == 2
    } == {
        "W_enc",
        "W_dec",
    }
    rounded = SAE.load_from_disk(tmp_path / "sae").requires_grad_(False)
    for matrix in (rounded.W_enc, rounded.W_dec):
        matrix.copy_(matrix.bfloat16())
    torch.testing.assert_close(components(tracer), components(Tracer.load(rounded)))

    tracer.trace(tiny.PROMPT).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    assert Tracer.for_graph(graph).verify(graph).passed
    with pytest.warns(UserWarning, match="were held in bfloat16, and these are in float32"):
        Tracer.load(tmp_path / "sae").run(graph)
    with pytest.raises(ValueError, match=r"were rounded to torch\.bfloat16"):
        Tracer.load(tracer.dictionaries, dictionaries_dtype="float32")
    assert Tracer.load([sae], dtype="bfloat16").dictionaries._saes[0].W_dec.dtype == torch.float32


def test_sparsify_from_the_hub_with_sublayers_and_seeds_beside_it(gpt2, hub_cache):
    root = hub_cache("someone/sae-tiny")
    saes = [stock(None, "", seed=seed, options={"rescale_acts_by_decoder_norm": False}) for seed in range(3)]
    for name, sae in zip(("layers.0/seed0", "layers.0/seed1", "layers.0.mlp/seed0"), saes, strict=True):
        write_sparsify(root / name, sae, gpt2.model)
        (root / name).parent.joinpath("config.json").unlink()
    (root / "config.json").write_text(json.dumps({"model": str(gpt2.model), "ctx_len": 2048}))

    def loaded(source):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tracer = Tracer.load(source)
        return tracer.dictionaries, " ".join(str(warning.message) for warning in caught)

    for source in ("someone/sae-tiny", root):
        chosen, said = loaded(source)
        assert torch.equal(chosen._saes[0].W_dec, saes[0].W_dec) and chosen.layers == [1]
        others = re.findall(r"as '(.*?)'", said)
        assert [loaded(other)[0].kind for other in others] == ["sae", "transcoder"]
        assert torch.equal(loaded(f"{source}:layers.0/seed1")[0]._saes[0].W_dec, saes[1].W_dec)
