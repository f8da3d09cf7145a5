"""Examples, tokens, logits and labels of features."""

import json
import shutil
from collections import Counter

import pytest
import tiny
from sae_lens import SAE
from transformers import AutoModelForCausalLM

import attribution
import graphs
from attribution import Features, Tracer
from dictionaries.sites import Site


@pytest.fixture
def folder(gpt2, tmp_path):
    return shutil.copytree(gpt2.dictionaries, tmp_path / "dicts")


def test_descriptions_are_what_stock_sae_lens_finds_in_the_corpus(gpt2, tmp_path, cached):
    attribution.train(gpt2.model, tmp_path / "dicts", **tiny.TRAINING, focus="a dog")
    sae, features = SAE.load_from_disk(tmp_path / "dicts" / "layer_2"), Features.load(tmp_path / "dicts")
    rows = []  # for each sequence: its ids, its activations from position 1 on, and the first that counts
    for batch, focus in cached:
        x = batch.activations[Site.residual(2)].bfloat16().float()
        active = sae.encode(x - x.mean(-1, keepdim=True)).detach()
        rows += [
            (ids.tolist(), a, len(ids) - 5 if focus else 1)
            for ids, a in zip(batch.sequences, active, strict=True)
        ]
    spell = gpt2.tracer._model.vocabulary.text_of

    for index in range(0, tiny.WIDTH, 5):
        feature = features.get(f"L2:f{index}")
        counted = [
            (float(a[p - 1, index]), i, p)
            for i, (ids, a, first) in enumerate(rows)
            for p in range(first, len(ids))
        ]
        fired = sorted((entry for entry in counted if entry[0]), reverse=True)
        assert (feature.firings, feature.density) == pytest.approx((len(fired), len(fired) / len(counted)))
        for found, back in ((feature.fires_on, 0), (feature.fires_after, 1)):
            shares = Counter()
            for value, i, p in fired:
                shares[rows[i][0][p - back]] += value / sum(entry[0] for entry in fired)
            assert {t.token_id: t.value for t in found} == pytest.approx(
                dict(shares.most_common(5)), rel=1e-4
            )

        # Sequences that open alike tie, so an example is checked by its size and then looked up.
        best = {}
        for value, i, _ in fired:
            best.setdefault(i, value)
        top = [e.activations[e.peak] for e in feature.examples if e.quantile == 1]
        assert top == pytest.approx(list(best.values())[:5])
        assert len(fired) < 100 or [e.quantile for e in feature.examples[5:]] == [0.75, 0.5, 0.25]
        for example in feature.examples:
            peak = pytest.approx(example.activations[example.peak], abs=1e-5)
            assert example.quantile == 1 or fired[int(len(fired) * (1 - example.quantile))][0] == peak
            windows = [
                (*rows[i], p, range(max(1, p - 12), min(len(rows[i][0]), p + 4)))
                for value, i, p in fired
                if value == peak
            ]
            assert any(
                (example.tokens, example.focus) == ([spell(ids[q]) for q in window], first > 1)
                and example.activations
                == pytest.approx([float(active[q - 1, index]) for q in window], abs=1e-4)
                and window[example.peak] == p
                for ids, active, first, p, window in windows
            )


@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
def test_promoted_and_suppressed_logits(setups, kind):
    setup = setups("gpt2", kind)
    name, model = setup.feature(2, 8), AutoModelForCausalLM.from_pretrained(setup.model).double()
    own = [layer[name] for layer in setup.oracle.by_layer.values() if name in layer]
    direction = [vector for vector in own if vector.norm() >= own[0].norm() / 2][-1]
    logits = model.lm_head(model.transformer.ln_f.weight * direction / direction.norm())[
        : len(tiny.tokenizer())
    ].detach()
    feature = setup.tracer.features.get(name)
    for found, sign in ((feature.promotes, 1), (feature.suppresses, -1)):
        assert [t.token_id for t in found] == (sign * logits).topk(5).indices.tolist()
        assert [t.value for t in found] == pytest.approx(
            [float(logits[t.token_id] - logits.mean()) for t in found], rel=1e-4
        )


def test_a_graph_carries_labels_and_examples_without_its_dictionaries(gpt2, folder, tmp_path):
    tracer, node = Tracer.load(folder), gpt2.feature(1, 8)
    Features.load(folder).set_labels({node: "caf\xe9 </script>"})
    graph = tracer.trace(tiny.PROMPT)
    matrix = graph.qk(*next(triple for triple in graph.stored_qk() if triple[0] > "1"))
    named = [c for c in (*graph.nodes(), *matrix.keys) if c.kind == "feature"]
    expected = [tracer.features.get(component.name) for component in named]
    graph.save(tmp_path / "g.h5")
    shutil.rmtree(folder)
    loaded = graphs.load(tmp_path / "g.h5")
    assert [loaded.feature(component.name) for component in named] == expected
    assert [component.label for component in named] == [feature.label for feature in expected]
    assert loaded.node(node).label == "caf\xe9 </script>"
    assert all(n.label.startswith("auto: ") for n in named if n.name.split("@")[0] != node.split("@")[0])


def test_each_trace_has_the_labels_of_its_moment(gpt2, folder):
    tracer, node = Tracer.load(folder), gpt2.feature(1, 8)
    automatic = tracer.features.get(node).label
    seen = []
    for label in ("", "mine", ""):
        Features.load(folder).set_labels({node: label})
        seen.append(tracer.trace(tiny.PROMPT).node(node).label)
    assert seen == [automatic, "mine", automatic]


def test_labels_are_set_found_and_removed(folder):
    features = Features.load(folder)
    automatic = features.get("L3:f7").label
    features.set_labels({"L3:f7": " Family\nNames ", "L1:f2": "other"})
    assert [f.name for f in Features.load(folder).search("family names")] == ["L3:f7"]
    assert {f.name for f in features.search(top=2)} == {"L3:f7", "L1:f2"}
    with pytest.raises(ValueError, match="layer 1 has features 0-63"):
        features.set_labels({"L1:f2": "lost", "L1:f64": "none"})
    features.set_labels({"L3:f7": ""})
    assert (features.labels(), features.get("L3:f7").label) == ({"L1:f2": "other"}, automatic)


def test_search_ranks_by_the_share_on_and_after_a_token(gpt2, tmp_path):
    attribution.train(gpt2.model, tmp_path / "dicts", **tiny.TRAINING, focus=" dog")
    features = Features.load(tmp_path / "dicts")
    everything = [features.get(f"L{layer}:f{i}") for layer in (1, 2, 3) for i in range(tiny.WIDTH)]

    def score(f):
        return (
            sum(t.value for t in f.fires_on + f.fires_after if t.token == " dog")
            * f.firings
            / (f.firings + 12)
        )

    assert features.search("DOG", top=3)[0] == max(everything, key=score)
    assert features.search("zebra") == []


LABELS = {"L1:f2": "caf\xe9, or tea", "L3:f40": "=1+1"}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(LABELS).encode("utf-16"),
        json.dumps([{"name": f"{name}@3", "label": label} for name, label in LABELS.items()]).encode(),
        b'{"layer": 1, "index": 2, "description": "caf\\u00e9, or tea"}\n\n'
        b'{"feature": "L3:f40", "label": "=1+1"}',
        'name,label\r\nL1:f2,"caf\xe9, or tea"\r\nL2:f1,\r\n,\r\nL3:f40,=1+1'.encode("utf-8-sig"),
        "My labels\n\nLayer;Feature;Label;Notes\n1;2,0;caf\xe9, or tea;\n3;40; =1+1 ;x\n".encode(),
        "label\tfeature\ncaf\xe9, or tea\tL1:f2\n=1+1\tL3:f40\n".encode("utf-16"),
    ],
)
def test_label_files_as_people_save_them(folder, tmp_path, content):
    (tmp_path / "labels").write_bytes(content)
    features = Features.load(folder)
    features.set_labels({"L2:f1": "kept"})
    assert features.import_labels(tmp_path / "labels") == 2
    assert features.labels() == {**LABELS, "L2:f1": "kept"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        ("name,label\n", "has no labels"),
        ("name,label\nL1:f2,a\nf3,b", "line 3: 'f3' is not a feature's name"),
        ("name,label\nL1:f2,a, or b", "line 2: it has more cells"),
        ('name,label\nL1:f2,"a\nL1:f3,b', "line 2: a cell opens with a quote"),
        ("name,label\nL1:f2,a\nL9:f2,b", "L9:f2 does not exist"),
        ("layer,feature,label\n1,1.000,a", "'1.000' is not"),
        pytest.param("name,label\nL1:f2," + "a" * 200_000, "the limit is 5,000", id="long"),
        ('{"L1:f2": 5}', "is not text"),
        ('{"L1:f2": "a"', "not JSON"),
        ('[{"name": "L1:f2"}]', "record 1: a field is missing"),
    ],
)
def test_a_bad_label_file_changes_nothing(folder, tmp_path, content, message):
    (tmp_path / "labels").write_text(content)
    with pytest.raises(ValueError, match=message):
        Features.load(folder).import_labels(tmp_path / "labels")
    assert Features.load(folder).labels() == {}
