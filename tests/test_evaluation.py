"""`evaluate` against hooks on the Hugging Face model."""

import pytest
import tiny
import torch
from oracle import Oracle

import attribution
from attribution import Tracer


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "sae"), ("llama", "sae"), ("gpt2", "crosscoder")])
def test_every_figure_on_the_users_text(setups, tmp_path, family, kind):
    setup = setups(family, kind)
    (tmp_path / "mine.txt").write_text(text := "Some TEXT, 123; that the cat saw! And more of it here.\n")
    found = setup.tracer.evaluate(text=tmp_path / "mine.txt", tokens=30, loss_tokens=15)
    ids = tiny.encode(text)
    oracles = [Oracle(setup.model, setup.dictionaries, [0, *ids[start : start + 15]]) for start in (0, 15)]
    first = oracles[0]

    def loss(layer=0, change=lambda x: x):
        last = first.run({layer: change}).stream[tiny.N_LAYERS]
        logits = first.model.get_output_embeddings()(first.norms[-1](last))
        return float(torch.nn.functional.cross_entropy(logits[1:-1], first.ids[0, 2:]))

    def named(oracle, layer, part):
        return {name: v for name, v in oracle.by_layer[layer].items() if part in name}

    assert (found.text, found.tokens, found.loss_tokens) == ("mine.txt", 30, 14)
    assert found.clean_loss == pytest.approx(loss(), rel=1e-5)
    assert [row.layer for row in found.layers] == [1, 2, 3]
    for layer, row in enumerate(found.layers, 1):
        x = torch.cat([o.centre(o.clean.stream[layer][1:]) for o in oracles])
        errors = torch.stack([v for o in oracles for v in named(o, layer, "error").values()])
        features = [name.split("@")[0] for o in oracles for name in named(o, layer, ":f")]
        assert row.variance_explained == pytest.approx(
            float(1 - errors.square().sum() / (x - x.mean(0)).square().sum())
        )
        born_here = {name for name in features if name.startswith(f"L{layer}:")}
        assert (row.l0, row.dead) == pytest.approx((len(features) / 30, 1 - len(born_here) / tiny.WIDTH))
        spliced = loss(layer, lambda own, e=errors[:15]: torch.cat([own[:1], own[1:] - e]))
        ablated = loss(layer, lambda own, x=x: torch.cat([own[:1], x.mean(0).expand(15, -1)]))
        assert (row.loss, row.ablated_loss) == pytest.approx((spliced, ablated), rel=1e-5)
        assert row.loss_recovered == pytest.approx((ablated - spliced) / (ablated - loss()), rel=1e-3)


def test_by_default_it_repeats_the_table_of_training(gpt2):
    found, manifest = Tracer.load(gpt2.dictionaries).evaluate(), gpt2.tracer.dictionaries.manifest
    assert found.tokens == manifest.corpus.held_out_tokens
    for row, quality in zip(found.layers, manifest.quality, strict=True):
        assert (row.variance_explained, row.dead) == pytest.approx((quality.variance_explained, quality.dead))


def test_training_text_is_recognised_under_another_name(gpt2, tmp_path):
    for name in ("train.txt", "copy.txt"):
        (tmp_path / name).write_text(" ".join(map(str, range(900))))
    attribution.train(gpt2.model, tmp_path / "dicts", text=tmp_path / "train.txt", **tiny.TRAINING)
    tracer = Tracer.load(tmp_path / "dicts")
    found = tracer.evaluate(
        text=tmp_path / "copy.txt", tokens=tracer.dictionaries.manifest.corpus.held_out_tokens
    )
    n_trained = tracer.dictionaries.manifest.corpus.tokens // 15
    assert found.text == f"copy.txt, less {n_trained} passages that were trained on"
    (tmp_path / "copy.txt").write_text(" ".join(map(str, range(100))))
    with pytest.raises(ValueError, match=r"all of copy\.txt was trained on"):
        tracer.evaluate(text=tmp_path / "copy.txt")


def test_later_sinks_are_left_out_of_the_variance(tmp_path):
    """Three tokens are made as long as sinks, as those that open a chat of Gemma 3's are said to be."""
    model, tokenizer = tiny.model("gemma3"), tiny.tokenizer()
    ids = tiny.encode(text := "Some TEXT, 123; that")[:15]
    model.get_input_embeddings().weight.data[ids[:3]] *= 300
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    attribution.train(tmp_path / "model", tmp_path / "dicts", **tiny.TRAINING)
    (tmp_path / "mine.txt").write_text(text)
    usual = [position for position, token in enumerate(ids, 1) if token not in ids[:3]]
    oracle = Oracle(tmp_path / "model", tmp_path / "dicts", [0, *ids])
    x = oracle.clean.stream[2][usual]
    errors = torch.stack([oracle.by_layer[2][f"L2:error@{position}"] for position in usual])
    expected = pytest.approx(float(1 - errors.square().sum() / (x - x.mean(0)).square().sum()), rel=1e-4)

    tracer = Tracer.load(tmp_path / "dicts" / "layer_2", dtype="float64")
    assert tracer.evaluate(text=tmp_path / "mine.txt", tokens=15).layers[0].variance_explained == expected
    with pytest.warns(UserWarning, match="as long as a sink's at position 1, 2, 3"):
        graph = tracer.trace([0, *ids], max_nodes=50)
    assert graph.provenance.variance_explained[1] == expected
    assert tracer.verify(graph, ablations=0).passed


def test_too_little_text_is_refused(gpt2, tmp_path):
    (tmp_path / "short.txt").write_text("the cat")
    with pytest.raises(ValueError, match="at least 15 tokens"):
        gpt2.tracer.evaluate(text=tmp_path / "short.txt")
    with pytest.raises(ValueError, match="0 tokens cannot be measured on"):
        gpt2.tracer.evaluate(loss_tokens=0)
