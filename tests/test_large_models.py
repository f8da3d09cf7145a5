"""What lets a large model fit: products in pieces, results kept on disk, and a few layers' dictionaries."""

import subprocess
import sys

import pytest
import tiny
import torch
from comparing import assert_identical

import attribution
from attribution import Tracer
from dictionaries import products
from dictionaries.storage import user_cache

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("n_rows", [3, 40])
def test_a_product_in_pieces_and_its_gradient_are_those_in_float64(
    monkeypatch, stored, is_transposed, n_rows
):
    monkeypatch.setattr(products, "_CPU_PIECE", 4 * 700)
    torch.manual_seed(0)
    weight = (torch.randn(53, 37).T if is_transposed else torch.randn(37, 53)).to(stored)
    x = torch.randn(2, n_rows, 37, requires_grad=True)
    reading = torch.randn(2, n_rows, 53)
    found = products.times(x, weight)
    (found * reading).sum().backward()
    torch.testing.assert_close(found, (x.double() @ weight.double()).float(), atol=2e-5, rtol=0)
    torch.testing.assert_close(x.grad, (reading.double() @ weight.double().T).float(), atol=2e-5, rtol=0)


def test_what_depends_on_the_model_alone_is_worked_out_once(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(user_cache, "user_cache_path", lambda name: tmp_path)

    def traced():
        return Tracer.load(model=gpt2.model, token_features=True).trace(tiny.PROMPT)

    first = traced()
    files = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*") if file.is_file()}
    assert {"head-roles", "token-directions"} <= {file.relative_to(tmp_path).parts[0] for file in files}
    assert_identical(traced(), first)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*") if file.is_file()} == files

    for file in files:
        if "token-features" not in file.parts:
            file.write_bytes(b"damaged")
    assert_identical(traced(), first)
    Tracer.load(model=gpt2.model, dtype="bfloat16").trace(tiny.PROMPT)
    assert len(list((tmp_path / "head-roles").iterdir())) == 2


def test_a_trace_without_dictionaries_imports_neither_sae_lens_nor_datasets(gpt2, tmp_path):
    arguments = ["trace", "the cat", "--model", str(gpt2.model), "--out", str(tmp_path / "g.h5")]
    hidden = "import sys; sys.modules.update(sae_lens=None, datasets=None, transformer_lens=None)"
    away = f"import os; os.environ['XDG_CACHE_HOME'] = {str(tmp_path)!r}"
    program = f"{hidden}; {away}; from attribution.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(("kind", "layers"), [("sae", [2]), ("transcoder", [0, 2])])
def test_only_the_layers_that_are_asked_for_are_trained(gpt2, tmp_path, kind, layers):
    manifest = attribution.train(
        gpt2.model, tmp_path / "d", kind=kind, layers=layers, epochs=3, **tiny.TRAINING
    )
    assert (list(manifest.layers), manifest.settings.epochs) == (layers, 3)
    tracer = Tracer.load(tmp_path / "d")
    graph = tracer.trace(tiny.PROMPT, max_nodes=None)
    assert {node.layer for node in graph.nodes() if node.kind.endswith("feature")} == set(layers)
    assert {row.layer for row in tracer.evaluate().layers} == set(layers)
    assert tracer.verify(graph, ablations=5).passed


def test_layers_that_cannot_be_trained_are_refused(qktrace):
    assert "has layers 1-3" in qktrace("train model --out d --layers 0-2", 2)
    assert "spans every layer" in qktrace("train model --out d --layers 2 --kind crosscoder", 2)
    assert "not a list of layers" in qktrace("train model --out d --layers 3-1", 2)
    assert "epochs is 0" in qktrace("train model --out d --epochs 0", 2)
