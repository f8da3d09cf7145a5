"""What is particular to token features. The engine's own tests also run on them, through `each`."""

import hashlib
import json
import shutil
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
import tiny
import torch
from browsing import bundle_of
from click.testing import CliRunner
from comparing import assert_identical
from oracle import layer_of, position_of
from sae_lens import SAE
from test_steering import edited
from token_oracle import TokenOracle

import attribution
import graphs
from attribution import Edit, Features, Tracer
from attribution.cli import main
from dictionaries.corpus.activations import ActivationCache
from dictionaries.sites import Site
from dictionaries.tokens import calibrating
from dictionaries.training import loop

CAT = tiny.encode(" cat")[0]


def direction(oracle, layer, side, position):
    """A token's whole direction there, as a change to the stream."""
    prefix = f"L{layer}:{side}"
    parts = [
        name for name in oracle.by_layer[layer] if name.startswith(prefix) and position_of(name) == position
    ]
    assert parts
    return sum(map(oracle.placed, parts))


def active_place(setup, layer, side):
    """A late position at which that side's direction has a positive amount."""
    names = setup.oracle.by_layer[layer]
    return max(
        position_of(name) for name in names if name.startswith(f"L{layer}:{side}") and position_of(name) < 8
    )


def test_components_are_the_measured_directions_fitted_by_least_squares(with_tokens):
    run = with_tokens.tracer.run(tiny.PROMPT)
    found = {layer: tiny.on_host(run.components(layer)) for layer in range(tiny.N_LAYERS + 1)}
    torch.testing.assert_close(found, with_tokens.oracle.by_layer)
    kinds = {node.kind for node in with_tokens.graph.nodes()}
    assert kinds >= {"on_token", "after_token", "position_feature", "says", "error"}
    assert ("on_class" in kinds) == (with_tokens.token_features == "trained")
    assert with_tokens.tracer.verify(with_tokens.graph, ablations=10).passed


def test_the_encoder_reading_adds_up_to_each_activation_by_its_gradient(with_tokens):
    graph = with_tokens.tracer.trace(tiny.PROMPT, max_nodes=None, reading="encoder")
    oracle = with_tokens.oracle
    by_kind = {node.kind: node for node in graph.nodes() if node.layer == 2 and node.position == 6}
    by_kind["says"] = next(node for node in graph.nodes() if node.kind == "says")
    for node in (by_kind[kind] for kind in by_kind.keys() - {"error", "bias"}):
        below = node.layer - 1
        jacobian = oracle.jacobian(below)[node.position]
        edges = graph.edges(target=node.name)
        assert sum(edge.weight for edge in edges) + node.constant == pytest.approx(
            oracle.activation(node.name)
        )
        reading = oracle.encoder(node.name)
        expected = [
            float(reading @ jacobian[:, position_of(e.source)] @ oracle.by_layer[below][e.source])
            for e in edges
        ]
        assert [edge.weight for edge in edges] == pytest.approx(expected, abs=1e-7)


def test_fitting_leaves_the_dictionaries_features_as_they_are_and_only_lowers_the_error(setups):
    plain = setups("neox").tracer.run(tiny.PROMPT).components(2)
    fitted = setups("neox", "sae", "fitted").tracer.run(tiny.PROMPT).components(2)
    for name, vector in plain.items():
        if "error" in name:
            assert fitted[name].norm() <= vector.norm()
        else:
            torch.testing.assert_close(fitted[name], vector)
    assert sum(fitted[name].norm() < 0.99 * plain[name].norm() for name in plain) > 3


def test_dictionaries_learn_exactly_what_the_token_features_leave(gpt2, tmp_path, cached, monkeypatch):
    rests = []

    def recording(self, cache: ActivationCache, *others, original=loop.TrainingLoop.fit):
        rests.append(cache.read(Site.residual(2), torch.arange(15)).double())
        original(self, cache, *others)

    monkeypatch.setattr(loop.TrainingLoop, "fit", recording)
    attribution.train(gpt2.model, out := tmp_path / "dicts", **tiny.WITH_TOKEN_FEATURES)
    oracle = TokenOracle(
        gpt2.model, out, cached[0][0].sequences[0].tolist(), out / "tokens.safetensors", True
    )
    expected = torch.zeros(16, tiny.D_MODEL, dtype=torch.float64)
    for name, vector in oracle.by_layer[2].items():
        expected[position_of(name)] += vector * name.startswith(("L2:f", "L2:bias", "L2:says", "L2:error"))
    assert (rests[0] - expected[1:]).norm() < 0.02 * expected[1:].norm()  # they are stored in bfloat16
    assert expected[1:].norm() < 0.95 * oracle.centre(oracle.clean.stream[2][1:]).norm()


def test_stock_sae_lens_refuses_a_dictionary_of_the_rest(classes):
    with pytest.raises(KeyError, match="trained_on_what_qktrace_token_features_leave"):
        SAE.load_from_disk(classes.dictionaries / "layer_1")
    with pytest.raises(ValueError, match="token features"):
        Tracer.load(classes.dictionaries / "layer_1", model=classes.model)


def test_a_token_that_the_corpus_never_had_gets_its_directions(gpt2, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(900))))
    out = tmp_path / "dicts"
    attribution.train(gpt2.model, out, text=tmp_path / "text.txt", **tiny.WITH_TOKEN_FEATURES)
    run = Tracer.load(out, dtype="float64").run(tiny.PROMPT)
    oracle = TokenOracle(gpt2.model, out, run.token_ids, out / "tokens.safetensors", True)
    torch.testing.assert_close(tiny.on_host(run.components(1)), oracle.by_layer[1])
    assert any(name.startswith(f"L1:on{CAT}@") for name in oracle.by_layer[1])


@pytest.mark.parametrize("side", ["key", "residual"])
def test_a_whole_direction_is_steered_with_its_classes(with_tokens, side):
    oracle = with_tokens.oracle
    position = active_place(with_tokens, 2, "after")
    node = f"L2:after@{position}"
    result = with_tokens.tracer.steer(with_tokens.graph, node, side=side, heads="2.1", scales=[-1])
    seen = edited(oracle, {2: -2 * direction(oracle, 2, "after", position)}, side, [(2, 1)])
    assert result.runs[0].probability == pytest.approx(seen.logits.softmax(-1)[result.target.token_id].item())
    assert result.runs[0].probability != pytest.approx(result.target.probability)


def test_a_token_is_swapped_by_removing_its_direction_and_setting_anothers(setups):
    alone = setups("gpt2", None, "fitted")
    oracle = alone.oracle
    position = active_place(alone, 2, "on")
    edits = [f"L2:on@{position}", Edit(f"L2:on7@{position}", "set", 1)]
    result = alone.tracer.steer(alone.graph, edits, side="query", heads="2.1", scales=[0], controls=0)
    change = -direction(oracle, 2, "on", position)
    change[position] += oracle.directions(7)[0, 1]
    seen = edited(oracle, {2: change}, "query", [(2, 1)])
    assert result.runs[0].probability == pytest.approx(seen.logits.softmax(-1)[result.target.token_id].item())
    own = Edit(f"L2:on{alone.graph.token_ids[position]}@{position}", "set", 1)
    with pytest.raises(ValueError, match="twice"):
        alone.tracer.steer(alone.graph, [edits[0], own], side="query", heads="2.1")


def test_a_graph_shows_a_whole_direction_as_its_parts(classes, tmp_path):
    classes.graph.save(tmp_path / "g.h5")
    position = active_place(classes, 2, "on")
    shown = CliRunner().invoke(main, ["features", str(tmp_path / "g.h5"), f"L2:on@{position}", "--json"])
    parts = [name for name in classes.oracle.by_layer[2] if name.startswith("L2:on")]
    expected = {name.partition("@")[0] for name in parts if position_of(name) == position}
    assert {card["name"] for card in json.loads(shown.stdout)} == expected


def test_says_is_scaled_where_it_is_and_can_be_set_for_any_token(classes):
    oracle = classes.oracle
    active = next(node for node in classes.graph.nodes() if node.kind == "says")
    added = torch.zeros_like(oracle.placed(active.name))
    added[-1] = 3 * oracle.says(7)[active.layer - 1]
    edits = [active.name, Edit(f"L{active.layer}:says7@-1", "set", 3)]
    result = classes.tracer.steer(classes.graph, edits, side="residual", heads="2.1", scales=[0])
    seen = edited(oracle, {active.layer: added - oracle.placed(active.name)}, "residual", [])
    assert result.runs[0].probability == pytest.approx(seen.logits.softmax(-1)[result.target.token_id].item())
    assert [control.kind for control in result.runs[0].other_controls] == ["another token", "active"]


def test_one_control_is_other_tokens_directions_at_the_same_norm(classes):
    oracle = classes.oracle
    position = active_place(classes, 1, "on")
    result = classes.tracer.steer(classes.graph, f"L1:on@{position}", side="residual", scales=[0])
    size = direction(oracle, 1, "on", position).norm()
    expected = []
    for token in set(range(len(tiny.tokenizer()))) - {classes.graph.token_ids[position]}:
        change = torch.zeros_like(oracle.clean.stream[1])
        change[position] = -size * torch.nn.functional.normalize(oracle.directions(token)[0, 0], dim=0)
        expected.append(oracle.run({1: change.add}).logits.softmax(-1)[result.target.token_id].item())
    control, _ = result.runs[0].other_controls
    assert control.kind == "another token" and len(set(control.probabilities)) > 5
    assert all(min(abs(p - own) for own in expected) < 1e-9 for p in control.probabilities)
    assert control.probability == pytest.approx(statistics.median(control.probabilities))
    learned = classes.tracer.steer(classes.graph, classes.feature(1, 4), side="residual")
    assert "another token" not in learned.control_kinds


def test_any_tokens_feature_can_be_set_by_its_text(setups):
    setup = setups("llama", None, "fitted")
    result = setup.tracer.steer(setup.graph, Edit('L2:on" cat"@4', "set", 2.0), side="residual", scales=[0])
    change = torch.zeros_like(setup.oracle.clean.stream[2])
    change[4] = 2 * setup.oracle.directions(CAT)[0, 1]
    expected = setup.oracle.run({2: change.add}).logits.softmax(-1)[result.target.token_id]
    assert result.runs[0].probability == pytest.approx(expected.item())
    assert (result.edits[0].node, result.edits[0].label) == (f"L2:on{CAT}@4", 'on " cat"')


def test_every_share_gives_token_features_apart(classes):
    graph = classes.graph
    for row in graph.info().layers[1:]:
        sizes = defaultdict(float)
        for node in (node for node in graph.nodes() if node.layer == row.layer):
            sizes[node.kind if node.kind in ("feature", "error", "bias", "sink") else "token"] += abs(
                node.effect
            )
        shares = [sizes[kind] / sum(sizes.values()) for kind in ("token", "feature", "error")]
        assert [row.token_features, row.features, row.error] == pytest.approx(shares)

    matrix = classes.tracer.qk(graph, "2.1", 8, 3, versus="rest")
    sums = defaultdict(float)
    for term in matrix.terms():
        kinds = term.query.kind, term.key.kind
        sums[next((k for k in ("error", "bias", "feature") if k in kinds), "token")] += term.value
    found = matrix.sums()
    assert [found[name] for name in ("token_features", "features", "error", "bias")] == pytest.approx(
        [sums[name] for name in ("token", "feature", "error", "bias")]
    )
    assert sum(found.values()) == pytest.approx(matrix.gap)


def test_the_variance_that_token_features_explain_is_what_goes_when_they_are_fitted(classes, tmp_path):
    (tmp_path / "mine.txt").write_text(text := "Some TEXT, 123; that the cat saw!")
    found = classes.tracer.evaluate(text=tmp_path / "mine.txt", tokens=15).layers[1]
    ids = [0, *tiny.encode(text)[:15]]
    oracle = TokenOracle(classes.model, classes.dictionaries, ids, classes.calibration, True)
    x = oracle.centre(oracle.clean.stream[2][1:])
    variance = (x - x.mean(0)).square().sum()
    measured = [name for name in oracle.by_layer[2] if name.startswith(("L2:on", "L2:after", "L2:position"))]
    rest = x - sum(map(oracle.placed, measured))[1:] - oracle.centre(oracle.saved["bias"][1])
    left = [name for name in oracle.by_layer[2] if name.startswith(("L2:error", "L2:says"))]
    errors = sum(map(oracle.placed, left))  # an evaluation does not fit `says`
    assert found.by_token_features == pytest.approx(float(1 - rest.square().sum() / variance))
    assert found.variance_explained == pytest.approx(float(1 - errors.square().sum() / variance))
    assert tiny.K + 2 < found.l0 <= tiny.K + 3


def test_reasons_count_a_direction_as_one_and_say_what_they_hold(classes):
    graph = classes.graph
    stories = [story for story in graph.explain(24).heads if story.reasons and story.reasons.rival]
    assert any(reason.by_classes for story in stories for reason in story.reasons.leading)

    def is_part(component, whole):
        if whole.kind not in ("on", "after"):
            return component.identity == whole.identity
        token = graph.tokens[position_of(component.name) - (whole.kind == "after")]
        return component.kind.startswith(f"{whole.kind}_") and whole.label == f'{whole.kind} "{token}"'

    for story in stories:
        why = story.reasons
        at_key, at_rival = (graph.qk(story.head, story.query, k).terms() for k in (story.key, why.rival.key))
        signed = [(term, term.value) for term in at_key] + [(term, -term.value) for term in at_rival]
        for reason in why.leading:
            parts = [
                (t, v) for t, v in signed if is_part(t.query, reason.query) and is_part(t.key, reason.key)
            ]
            assert reason.value == pytest.approx(sum(value for _, value in parts))
            assert reason.value >= 0.05 * why.rival.gap
            of_classes = [value for term, value in parts if "class" in term.query.kind + term.key.kind]
            assert reason.by_classes == pytest.approx(sum(of_classes))
            assert reason.readable == ("unlabelled" not in reason.query.label + reason.key.label)
            assert position_of(reason.key.name) == (why.rival.key if reason.on_rival else story.key)
            if reason.key.kind in ("on", "after"):  # a token that both keys have tells nothing apart
                assert len({position_of(term.key.name) for term, _ in parts}) == 1
        if (gap := why.rival.gap) < 0.5:
            assert why.held is None and "%" not in story.in_short
            continue
        for share, listed in (
            (why.held, why.leading),
            (why.readable, [r for r in why.leading if r.readable]),
        ):
            part = sum(reason.value for reason in listed)
            assert share == pytest.approx(part / (part + abs(gap - part))) and share <= 1
        assert (why.readable < 0.5) == story.in_short.startswith(("Only", "No large"))
        error = sum(value for term, value in signed if "error" in (term.query.kind, term.key.kind))
        assert bool(story.advice) == (why.readable < 0.5 or error >= 0.5 * gap)


def test_the_calibration_text_is_the_one_that_saved_graphs_were_traced_with():
    digest = hashlib.sha256(" ".join(calibrating._SENTENCES).encode()).hexdigest()
    assert digest.startswith("7676796fbf46c17a")


def test_token_features_need_no_sound_cache(gpt2, tmp_path, monkeypatch):
    def effects(cache):
        monkeypatch.setattr("dictionaries.storage.user_cache.user_cache_path", lambda name: cache)
        tracer = attribution.Tracer.load(model=gpt2.model, token_features=True)
        return [node.effect for node in tracer.trace(tiny.PROMPT, target=5, max_nodes=20).nodes()]

    first = effects(tmp_path)
    assert effects(tmp_path) == first
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(b"")
    assert effects(tmp_path) == first
    (tmp_path / "file").touch()
    assert effects(tmp_path / "file" / "unwritable") == first


def test_layer_0_is_reported_as_embeddings_and_not_as_learned(classes, qktrace):
    classes.graph.save("classes.h5")
    rows = [line.split() for line in qktrace("info classes.h5").partition("before pruning")[2].splitlines()]
    assert ["embeddings", "token", "features", "learned"] in [row[3:7] for row in rows]
    assert next(row[2:5] for row in rows if row[:1] == ["0"]) == ["100%", "0%", "0%"]


def test_a_model_in_half_precision_does_not_share_its_calibration(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("dictionaries.storage.user_cache.user_cache_path", lambda name: tmp_path)
    for dtype in ("bfloat16", "float32"):
        Tracer.load(model=gpt2.model, dtype=dtype, token_features=True)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


@pytest.mark.sampled(2)
def test_a_graph_is_saved_exported_and_reloaded_with_its_token_features(with_tokens, tmp_path):
    graph = with_tokens.tracer.trace(tiny.PROMPT, max_nodes=150)
    graph = graph.with_sweep(with_tokens.tracer.steer(graph, "L1:on@8", side="residual"))
    graph.save(tmp_path / "g.h5")
    loaded = graphs.load(tmp_path / "g.h5")
    assert_identical(loaded, graph)
    assert Tracer.for_graph(loaded).verify(loaded, ablations=0).passed
    node = next(node for node in loaded.nodes() if node.kind == "on_token")
    token = loaded.tokens[node.position]
    assert loaded.node(f'L{node.layer}:on"{token}"@{node.position}') == node
    assert node.label == loaded.feature(node.name).label == f'on "{token}"'
    assert bool(loaded.feature(node.name).related) == (with_tokens.token_features == "fitted")
    assert node.name in bundle_of(loaded.export(tmp_path / "g.html")[0].read_text())
    for name in ("g.graphml", "g.csv"):
        assert node.name in loaded.export(tmp_path / name)[0].read_text()
    exported = json.loads(loaded.export(tmp_path / "g.json")[0].read_text())
    assert node.label in [entry["clerp"] for entry in exported["nodes"]]


def test_a_class_lists_the_tokens_that_have_it_most_and_takes_a_label(classes, tmp_path):
    folder = shutil.copytree(classes.dictionaries, tmp_path / "dicts")
    node = next(node for node in classes.graph.nodes() if node.kind == "after_class")
    number = int(node.name.partition("@")[0].partition("afterc")[2])
    members = Features.load(folder).get(node.name).related
    shares = [float(classes.oracle.classes(member.token_id)[number]) for member in members]
    assert [member.value for member in members] == pytest.approx(shares, abs=0.03)
    assert members[0].value == pytest.approx(1)
    assert f"L1:afterc{number}" in [f.name for f in Features.load(folder).search(members[0].token, top=None)]

    Features.load(folder).set_labels({f"L{layer_of(node.name) % 3 + 1}:afterc{number}": "kin"})
    assert Tracer.load(folder).trace(tiny.PROMPT, max_nodes=None).node(node.name).label == "kin"


def test_a_search_finds_a_tokens_own_features_first(classes):
    found = Features.load(classes.dictionaries).search("cat", top=4)  # "cat" is a token too
    assert [(f.name, f.label) for f in found[1::2]] == [
        (f"L1:on{CAT}", 'on " cat"'),
        (f"L1:after{CAT}", 'after " cat"'),
    ]


def test_adapting_keeps_the_token_features_and_the_old_features(classes, tmp_path):
    manifest = attribution.adapt(classes.dictionaries, tmp_path / "more", focus=tiny.PROMPT, tokens=600)
    assert manifest.token_features == classes.tracer.dictionaries.manifest.token_features
    before = classes.tracer.run(tiny.PROMPT).components(2)
    after = Tracer.load(tmp_path / "more", dtype="float64").run(tiny.PROMPT).components(2)
    measured = [name for name in before if name.startswith(("L2:on", "L2:after", "L2:position"))]
    torch.testing.assert_close([after[name] for name in measured], [before[name] for name in measured])
    errors = [
        sum(found[name].square().sum() for name in found if "error" in name) for found in (after, before)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("L1:on9999@3", "9999"),
        ("L1:onc999@3", "there are classes 0-"),
        ('L1:on" cat dog"@3', "token"),
        ("L0:after@3", "start in layer 1"),
    ],
)
def test_a_token_feature_that_does_not_exist_is_refused(classes, name, message):
    with pytest.raises(ValueError, match=message):
        classes.tracer.steer(classes.graph, Edit(name, "set", 1.0), side="residual")


def test_mistakes_are_named(gpt2, classes, tmp_path):
    with pytest.raises(ValueError, match="trace with --token-features"):
        gpt2.tracer.steer(gpt2.graph, "L1:on@3", side="residual")
    with pytest.raises(ValueError, match="token features take 3"):
        attribution.train(gpt2.model, tmp_path / "few", **tiny.TRAINING | {"k": 3}, token_features=True)
    fitted = Tracer.load(gpt2.dictionaries, token_features=True).trace(tiny.PROMPT, max_nodes=20)
    with pytest.raises(ValueError, match="token features"):
        Tracer.load(gpt2.dictionaries).verify(fitted)
    folder = shutil.copytree(classes.dictionaries, tmp_path / "dicts")
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 4
    (folder / "tokens.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has lost its tokens\.safetensors"):
        Tracer.load(folder)
