"""Saving, loading and querying a graph."""

import errno
import json
import os
import pickle
import random
import shutil
from itertools import product

import h5py
import numpy as np
import pytest
import tiny
import torch
from comparing import assert_identical

import graphs
from attribution import AttentionScore
from attribution.engine.components import check_ids, node_ids
from attribution.tracing.assembly import rounded_loadings
from graphs.schema.kinds import KIND_BITS, KINDS, Kind
from graphs.schema.names import Extent, NodeName
from graphs.schema.tokens import quote


@pytest.fixture
def saved(gpt2, tmp_path):
    gpt2.graph.save(tmp_path / "graph.h5")
    return tmp_path / "graph.h5"


@pytest.mark.parametrize("prompt", ["the cat saw a dog", "the"])
def test_a_graph_comes_back_whole(gpt2, tmp_path, prompt):
    graph = gpt2.tracer.trace(prompt, against=" cat")
    graph.save(tmp_path / "new" / "graph.h5")
    assert_identical(graphs.load(tmp_path / "new" / "graph.h5"), graph)


def test_plain_h5py_reads_it_as_documented(gpt2, saved):
    with h5py.File(saved) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == (b"qktrace-graph", 6)
        assert json.loads(file["provenance"][0])["model"] == str(gpt2.model)
        names, edges, qk = file["nodes/name"][:], file["edges"], file["qk"]
        i, strongest = np.abs(edges["weight"]).argmax(), gpt2.graph.edges(top=1)[0]
        assert [names[edges[end][i]].decode() for end in ("source", "target")] == [
            strongest.source,
            strongest.target,
        ]
        assert edges["heads"].compression == "gzip"

        def ragged(name, i):
            return qk[name]["data"][slice(*qk[name]["offsets"][i : i + 2])]

        matrix = gpt2.graph.qk(f"{qk['layer'][3]}.{qk['head'][3]}", qk["query"][3], qk["key"][3])
        assert [n.decode() for n in qk["components/name"][:][ragged("keys", 3)]] == [
            c.name for c in matrix.keys
        ]
        np.testing.assert_equal(ragged("values", 3).reshape(matrix.values.shape), matrix.values)


def test_odd_tokens_survive_and_are_shown_escaped(gpt2, tmp_path):
    gpt2.tracer.trace("\xe9\0\x1b[", target="\0").save(tmp_path / "graph.h5")
    graph = graphs.load(tmp_path / "graph.h5")
    assert graph.tokens == ["<s>", "é⟨1/2⟩", "é⟨2/2⟩", "\0", "\x1b", "["]
    assert [graph.node(f"L0:token@{p}").label for p in (1, 3, 4)] == ['"é⟨1/2⟩"', r'"\x00"', r'"\x1b"']
    assert quote('a "b"\n') == r'"a \"b\"\n"'


def test_saving_over_an_open_file_harms_neither(gpt2, saved):
    with h5py.File(saved) as reader:
        gpt2.tracer.trace("the cat").save(saved)
        assert reader["token_ids"][:].tolist() == gpt2.graph.token_ids
    assert graphs.load(saved).tokens == ["<s>", "the", " cat"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(gpt2, saved, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        gpt2.tracer.trace("the cat").save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_that_is_no_graph_is_refused(tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    h5py.File(tmp_path / "other.h5", "w").close()
    for name in ("text.h5", "other.h5"):
        with pytest.raises(ValueError, match="not a qktrace graph"):
            graphs.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        graphs.load(tmp_path / "missing.h5")


def test_a_newer_format_is_refused(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        graphs.load(saved)


def replace_dataset(file, path, data):
    del file[path]
    file[path] = data


def test_what_a_later_release_added_is_saved_again(gpt2, saved):
    with h5py.File(saved, "r+") as file:
        file["extensions/why/heads/patched"] = [1.5, -0.25]
        file["extensions/why/rules"] = np.array(["é".encode()])
        provenance = json.loads(file["provenance"][0]) | {"model_revision": "step1000"}
        replace_dataset(file, "provenance", np.array([json.dumps(provenance)], dtype="S"))
    graphs.load(saved).prune(20).save(copy := saved.with_name("copy.h5"))
    gpt2.graph.save(saved)  # which never had them
    for path in (copy, saved):
        with h5py.File(path) as file:
            assert file["extensions/why/heads/patched"][:].tolist() == [1.5, -0.25]
            assert file["extensions/why/rules"][0].decode() == "é"
            assert json.loads(file["provenance"][0])["model_revision"] == "step1000"


def test_a_later_releases_kind_is_refused_only_in_a_graph_that_has_it(gpt2, saved):
    with h5py.File(saved, "r+") as file:
        replace_dataset(file, "kinds", np.append(file["kinds"][:], [b"source", b"expert"]))
        for path in ("nodes/dropped_abs", "effect_sizes"):
            replace_dataset(file, path, np.pad(file[path][:], [(0, 0), (0, 2)]))
    assert_identical(graphs.load(saved), gpt2.graph)
    with h5py.File(saved, "r+") as file:
        file["nodes/kind"][-1] = len(Kind) + 1
    with pytest.raises(ValueError, match=r"kind 'expert'.*upgrade"):
        graphs.load(saved)


def test_ids_tell_apart_all_kinds_that_there_is_room_for_and_a_larger_model_is_refused():
    corners = [range(2**KIND_BITS), (0, 1, 255), (0, 1, 2**20 - 1), (0, 1, 255), (0, 1, 2**20 - 1)]
    ids = node_ids(torch.tensor(list(product(*corners))))
    assert len(ids.unique()) == len(ids) and ids.min() >= 0
    with pytest.raises(ValueError, match="255 layers"):
        check_ids(Extent("large", 255, 8, 10, [], False, int))


def test_rounded_loadings_keep_their_sums_their_zeros_and_five_digits_of_the_largest():
    generator = np.random.default_rng(0)
    exact = generator.normal(size=(500, 12)) * 10.0 ** generator.uniform(-20, 5, (500, 1))
    exact = (exact * (generator.random(exact.shape) < generator.random((500, 1)))).astype(np.float32)
    rounded = rounded_loadings(exact)
    largest = np.abs(exact).max(1)
    assert rounded.dtype == np.float32 and (rounded != exact).any() and not rounded[exact == 0].any()
    assert (np.abs(rounded - exact).max(1) <= 11 * 2**-18 * largest).all()
    assert (np.abs((rounded - exact).sum(1, dtype=float)) <= 2e-7 * largest).all()


def test_a_trace_words_nothing_and_its_graph_pickles(gpt2, monkeypatch):
    with monkeypatch.context() as patch:
        for worded in ("name", "label"):
            patch.setattr(graphs.Component, worded, property(lambda _: pytest.fail("a trace made words")))
        graph = gpt2.tracer.trace(tiny.PROMPT, max_nodes=30)
    assert_identical(pickle.loads(pickle.dumps(graph)), graph)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "dangling", "missing"])
def test_a_damaged_file_is_refused(saved, damage):
    with h5py.File(saved, "r+") as file:
        offset = file["edges/weight"].id.get_chunk_info(0).byte_offset + 50
        if damage == "dangling":
            file["edges/source"][0] = 10**6
        if damage == "missing":
            del file["nodes/effect"]
    content = bytearray(saved.read_bytes())
    content[offset] ^= damage == "flipped"
    saved.write_bytes(content[: len(content) // 2] if damage == "truncated" else content)
    with pytest.raises(ValueError, match="is damaged"):
        graphs.load(saved)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absurd", "declares 8,000,000,000,000 bytes"),
        ("linked column", "a link to somewhere else"),
        ("linked table", "a link to somewhere else"),
        ("external", "stored outside the file"),
        ("virtual", "stored outside the file"),
        ("NaN", "NaN or infinite"),
        ("provenance", "Provenance n_heads"),
    ],
)
def test_a_file_that_asks_for_too_much_or_for_other_files_is_refused(saved, fault, message):
    other, name = shutil.copy(saved, saved.with_name("other.h5")), "edges/weight"
    with h5py.File(saved, "r+") as file:
        weights, made = file[name][...], json.loads(file["provenance"][0])
        del file[{"linked table": "edges", "provenance": "provenance"}.get(fault, name)]
        match fault:
            case "absurd":
                file.create_dataset(name, (10**12,), "f8", compression="gzip")
            case "linked column" | "linked table":
                name = name if fault == "linked column" else "edges"
                file[name] = h5py.ExternalLink(other, name)
            case "external":
                file.create_dataset(name, weights.shape, "f8", external=[(other, 0, weights.nbytes)])
            case "virtual":
                layout = h5py.VirtualLayout(weights.shape, "f8")
                layout[:] = h5py.VirtualSource(other, name, weights.shape)
                file.create_virtual_dataset(name, layout)
            case "NaN":
                file[name] = weights * np.nan
            case "provenance":
                file["provenance"] = np.array([json.dumps(made | {"n_heads": "many"})], dtype="S")
    with pytest.raises(ValueError, match=f"is damaged .*{message}"):
        graphs.load(saved)


def test_a_byte_changed_anywhere_is_refused_or_changes_nothing(gpt2, tmp_path):
    graph, generator, refused = gpt2.graph.prune(20), random.Random(0), 0
    graph.save(path := tmp_path / "g.h5")
    whole = path.read_bytes()
    for _ in range(60):
        content = bytearray(whole)
        content[generator.randrange(len(content))] ^= generator.randrange(1, 256)
        path.write_bytes(content)
        try:
            assert_identical(graphs.load(path), graph)
        except ValueError as error:
            refused += str(path) in str(error)
    assert refused > 30


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(4)
def test_any_graph_pruned_at_random_keeps_its_sums_and_comes_back_whole(setups, tmp_path, seed):
    generator = random.Random(seed)
    setup = setups(*generator.choice(["gpt2", "gemma2", "gpt2 crosscoder"]).split())
    prompt = [generator.randrange(1, tiny.VOCABULARY) for _ in range(generator.randint(2, 12))]
    target = generator.choice([None, 5, "L2:error@-1", AttentionScore("2.1", -1, -2)])
    whole = setup.tracer.trace(
        prompt, target=target, max_nodes=None, reading=generator.choice(["decoder", "encoder"])
    )
    budget = len(whole.outputs) + generator.randint(5, 60)
    graph = whole.prune(budget, max_edges=budget * generator.randint(1, 6)).auto_group()
    assert graph.info().nodes <= budget
    for node in graph.nodes():
        kept = sum(edge.weight for edge in graph.edges(target=node.name))
        assert kept + node.dropped + node.constant == pytest.approx(node.value, abs=1e-4)
        assert node in graph.outputs or graph.edges(source=node.name)
    graph.save(tmp_path / "g.h5")
    assert_identical(graphs.load(tmp_path / "g.h5"), graph)


def test_random_node_names_round_trip_and_are_distinct():
    generator, seen = random.Random(0), {}
    for _ in range(2000):
        kind, layer, position, index = (
            generator.choice(list(Kind)),
            *(generator.randrange(1, 10**n) for n in (1, 2, 3)),
        )
        layer *= kind != Kind.POSITION  # in any later layer that name is the position's token feature
        template = KINDS[kind].template
        key = generator.randrange(100) if "{key}" in template else -1
        node = NodeName(kind, layer, position, index if "{index}" in template else -1, key)
        node = NodeName(kind, index=index) if kind == Kind.LOGIT else node
        assert NodeName.parse(str(node)) == node == seen.setdefault(str(node), node)


def test_networkx_has_every_node_and_edge(gpt2):
    network, graph = gpt2.graph.to_networkx(), gpt2.graph
    assert {name: data["effect"] for name, data in network.nodes(data=True)} == {
        n.name: n.effect for n in graph.nodes()
    }
    found = {(s, t): (data["weight"], data["heads"]) for s, t, data in network.edges(data=True)}
    assert found == {(e.source, e.target): (e.weight, e.heads) for e in graph.edges()}


def test_edge_filters(gpt2):
    graph, everything = gpt2.graph, gpt2.graph.edges()
    assert [abs(e.weight) for e in everything] == sorted((abs(e.weight) for e in everything), reverse=True)
    assert graph.edges(source="L1:error@-1") == [e for e in everything if e.source == "L1:error@8"]
    into = [e for e in everything if e.target == "L2:error@5" and not e.source.endswith("@5")]
    assert graph.edges(target="L2:error@5", cross_position=True, top=7) == into[:7]
    loaded = sorted((e for e in everything if e.heads.get("1.3")), key=lambda e: -abs(e.heads["1.3"]))
    assert graph.edges(head="1.3") == loaded
    with pytest.raises(ValueError, match="not in this graph"):
        graph.edges(source="L3:error@2")


@pytest.mark.parametrize(
    "name",
    ["L5:f732@6", "L5:error@6", "L5:bias@6", "L5:sink@0", "L0:token@6", "L0:position@6", "logit:25737"],
)
def test_node_names_round_trip(name):
    assert str(NodeName.parse(name)) == name
    for broken in (name + "x", " " + name, name.replace(":", ";")):
        with pytest.raises(ValueError, match="not a node name"):
            NodeName.parse(broken)
