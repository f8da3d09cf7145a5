"""Activation and path patching, against Hugging Face's own modules."""

import json
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pandas
import pytest
import tiny
import torch
from oracle import StockSaes
from patching import HEADS, Patcher, interrupt, logit_difference, rows, write_rows
from wired import Wired

import attribution
import graphs
from attribution import Direction
from attribution.analysis.tasks import patch_study
from attribution.analysis.tasks.patch_study import PatchStudy

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

ROWS = [row | {"roles": {"name": 3}} for row in rows(4)]
VECTORS = torch.randn(2, tiny.D_MODEL, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def close(expected):
    """Transformers rounds some steps to float32."""
    return pytest.approx(expected, abs=3e-5)


def effects(found):
    return [row.effect for row in found.prompts]


def masked(value, donor, units=None, positions=slice(None)):
    found = value.clone()
    cells = (positions, slice(None) if units is None else units)
    found[cells] = donor[cells]
    return found


def falls(wired, edits, given=ROWS, donor=None, restore=False):
    """`edits` gives a run's `read` and `write`, from what the donor's run has computed."""
    found = []
    for row in given:
        own, other = (row["token_ids"], row["counterfactual"])[:: -1 if restore else 1]
        clean, seen = wired.run(own)
        patched, _ = wired.run(own, **edits(wired.run(other)[1] if donor is None else donor(seen)))
        fall = float(logit_difference(row)(clean[-1] - patched[-1]))
        found.append(-fall if restore else fall)
    return found


def writing(**cells):
    """By name, with `_` for its colon: the units and the positions that get the donor's value."""

    def edits(donor):
        def write(name, value, seen):
            cell = cells.get(name.replace(":", "_"))
            return value if cell is None else masked(value, donor[name], *cell)

        return {"write": write}

    return edits


def test_every_source_is_patched_as_by_hooks(family):
    wired = Wired(family.model)
    cases = {
        "0.1,1.2,1.3": writing(L0_z=[1], L1_z=[slice(2, 4)]),
        "1.0@name,2.1@last": writing(L1_z=[0, 3], L2_z=[1, -1]),
        "L1:attention@-3": writing(L1_z=[None, -3]),
        "L1:stream@name+1": writing(L1_stream=[None, 4]),
        "embeddings@6,L3:stream@-2": writing(L0_stream=[None, 6]),
    }
    if family.family != "attention-only":
        cases["L0:mlp@3,L1:n7,0.0"] = writing(L0_mlp=[None, 3], L1_neurons=[7], L0_z=[0])
    for source, edits in cases.items():
        for restore in (False, True):
            found = family.writer.patch(ROWS, source, restore=restore)
            assert effects(found) == close(expected := falls(wired, edits, restore=restore)), source
            assert max(map(abs, expected)) > 5e-4
    assert (found.effect, found.standard_error) == close((fmean(expected), stdev(expected) / 2))
    assert found.share == close(found.effect / fmean(row.metric - row.donor for row in found.prompts))


def along_paths(wired, heads, mlps, receivers):
    """`receivers` has the positions of each."""

    def edits(donor):
        def read(receiver, stream, seen):
            if receiver not in receivers:
                return stream
            change = sum(donor[name] - seen[name] for name in mlps if name in seen)
            for layer, numbers in heads.items():
                if f"L{layer}:z" in seen and wired.reads(receiver, f"{layer}.0"):
                    z = masked(seen[f"L{layer}:z"], donor[f"L{layer}:z"], numbers)
                    change = change + wired.attention_write(layer, z) - seen[f"L{layer}:attention"]
            return masked(stream, stream + change, None, receivers[receiver])

        return {"read": read}

    return edits


def test_only_the_receivers_read_a_patched_path(family):
    wired = Wired(family.model)
    every = slice(None)
    cases = [(("0.1,0.2", f"2.3<{side}>"), ({0: [1, 2]}, [], {f"2.3<{side}>": every})) for side in "qkv"]
    cases += [
        (
            ("0.1,1.0", "1.2<k>,2.0<q>@last,logits"),
            ({0: [1], 1: [0]}, [], {"1.2<k>": every, "2.0<q>": -1, "logits": every}),
        ),
        (("2.1", "logits"), ({2: [1]}, [], {"logits": every})),
    ]
    if family.family != "attention-only":
        cases += [
            (
                ("0.3,1.1,L0:mlp", "L1:mlp,2.2<v>"),
                ({0: [3], 1: [1]}, ["L0:mlp"], {"L1:mlp": every, "2.2<v>": every}),
            )
        ]
    for (source, receiver), by_hooks in cases:
        expected = falls(wired, along_paths(wired, *by_hooks))
        assert effects(family.writer.patch(ROWS, source, receiver=receiver)) == close(expected), receiver
        assert max(map(abs, expected)) > 5e-4


def test_a_side_alone_patches_the_heads_own_input(family):
    def edits(donor):
        inputs = {"1.2<q>": donor["L1:stream"], "1.2<k>": donor["L1:stream"], "2.0<q>": donor["L2:stream"]}
        inputs["2.0<k>"] = donor["L2:stream"]
        return {"read": lambda receiver, stream, seen: inputs.get(receiver, stream)}

    found = family.writer.patch(ROWS, "1.2,2.0", side="query,key")
    assert effects(found) == close(falls(Wired(family.model), edits))


@pytest.mark.parametrize("donor", ["zero", "mean"])
def test_the_other_donors(family, donor):
    wired = Wired(family.model)
    alike = ROWS[::2]  # whose places are their positions
    runs = [wired.run(row["token_ids"])[1] for row in alike]
    values = {
        name: torch.stack([seen[name] for seen in runs]).mean(0) * (donor == "mean") for name in runs[0]
    }
    source, cells = "0.1,L2:stream@name", {"L0_z": [1], "L2_stream": [None, 3]}
    if family.family != "attention-only":
        source, cells = f"{source},L1:n5,L0:mlp@last", cells | {"L1_neurons": [5], "L0_mlp": [None, -1]}
    expected = falls(wired, writing(**cells), alike, lambda seen: values)
    assert effects(family.writer.patch(alike, source, donor=donor)) == close(expected)


def test_a_subspace_is_patched_and_the_rest_of_the_stream_is_not(family):
    wired = Wired(family.model)
    is_centred = family.family.startswith(("gpt2", "neox", "attention-only"))
    vectors = VECTORS - is_centred * VECTORS.mean(1, keepdim=True)
    projection = torch.linalg.pinv(vectors) @ vectors

    def in_the_stream(donor):
        return {"write": lambda name, x, _: x + (donor[name] - x) @ projection if name == "L1:stream" else x}

    def into_a_key(donor):
        def read(receiver, x, seen):
            return x + (donor["L1:stream"] - seen["L1:stream"]) @ projection if receiver == "2.1<k>" else x

        return {"read": read}

    direction = Direction(VECTORS, 1)
    assert effects(family.writer.patch(ROWS, direction)) == close(falls(wired, in_the_stream))
    found = family.writer.patch(ROWS, direction, receiver="2.1", side="key")
    assert effects(found) == close(falls(wired, into_a_key))


def test_features_get_their_donors_value_in_the_run_as_it_is(gpt2):
    wired = Wired(gpt2.model)
    saes = gpt2.oracle.dictionaries
    assert isinstance(saes, StockSaes)

    def vectors(layer, x, chosen):
        stream = [torch.zeros_like(x[0])]
        for row in x[1:]:
            parts = saes.parts(layer, {layer: row})
            stream.append(sum((parts.get((layer, i), 0) for i in chosen), 0 * row))
        return torch.stack(stream)

    chosen = range(0, tiny.WIDTH, 2)

    def edits(donor):
        def write(name, x, seen):
            layer = {"L1:stream": 1, "L2:stream": 2}.get(name)
            return x + vectors(layer, donor[name], chosen) - vectors(layer, x, chosen) if layer else x

        return {"write": write}

    found = gpt2.tracer.patch(ROWS, [f"L{layer}:f{i}" for layer in (1, 2) for i in chosen])
    assert effects(found) == close(falls(wired, edits)) and abs(found.effect) > 1e-3


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_a_feature_changes_nothing_in_a_stream_that_is_the_twins_already(with_tokens, layer):
    sources = ["embeddings", f"L{layer}:on", *(f"L{layer}:f{i}" for i in range(tiny.WIDTH))]
    has_saes = with_tokens.dictionaries is not None
    assert with_tokens.tracer.patch(ROWS, sources if has_saes else sources[:2]).share == close(1)


def test_a_sublayers_feature_is_patched_as_it_is_steered(transcoded):
    row = ROWS[0]
    asked = {"counterfactual": row["counterfactual"], "target": row["target"], "against": row["against"]}
    graph = transcoded.tracer.trace(row["token_ids"], **asked, max_nodes=300)
    features = (node for node in graph.nodes() if node.kind in ("mlp_feature", "attn_feature"))
    node = max(features, key=lambda node: abs(node.effect))
    edit = attribution.Edit(node.name, "twin")
    clean, steered = transcoded.tracer.steer(graph, edit, side="residual", scales=[1, 0], controls=0).runs
    found = transcoded.tracer.patch([row], node.name)
    assert found.effect == close(clean.logit - steered.logit) and abs(found.effect) > 1e-4


def test_a_sweep_is_each_of_its_patches_alone(family):
    patch = family.writer.patch
    sweeps = [
        ({"each": "heads"}, lambda one: {"source": one.name}, 12),
        (
            {"each": "heads", "side": "value", "at": "name"},
            lambda one: {"source": one.name, "side": "value", "at": 3},
            12,
        ),
        ({"each": "heads", "receiver": "2.1<k>"}, lambda one: {"source": one.name, "receiver": "2.1<k>"}, 8),
        (
            {"each": "heads", "source": "1.0", "side": "query"},
            lambda one: {"source": "1.0", "receiver": f"{one.name}<q>"},
            4,
        ),
        ({"each": "attention", "restore": True}, lambda one: {"source": one.name, "restore": True}, 3),
    ]
    for asked, alone, size in sweeps:
        found = patch(ROWS, **asked)
        assert len(found.sweep) == size and found.effect is None
        for one in found.sweep[::3]:
            assert one.effects == pytest.approx(effects(patch(ROWS, **alone(one))), abs=1e-9)


def test_a_sweep_by_place_counts_the_prompts_that_have_each(gpt2):
    found = gpt2.writer.patch(ROWS, each="stream")
    patcher = Patcher(gpt2.model)
    places = {(one.layer, one.place): one for one in found.sweep}
    assert {place for _, place in places} == {place.name for place in found.places} >= {"name", "last", "-9"}
    assert [effect is None for effect in places[1, "-9"].effects] == [True, False] * 2
    for row, effect in zip(ROWS, places[2, "name+1"].effects, strict=True):
        donor = patcher.of(row["counterfactual"])[2][1][0]
        patched, *_ = patcher.run(
            patcher.embeddings(row["token_ids"]),
            streams=lambda layer, x, donor=donor: masked(x[0], donor, None, 4)[None] if layer == 2 else x,
        )
        assert effect == close(float(logit_difference(row)(patcher.of(row["token_ids"])[0] - patched)))
    table = found.to_pandas()
    assert table.groupby(["layer", "place"]).effect.mean()[1, "-9"] == pytest.approx(places[1, "-9"].effect)
    assert np.allclose(table.metric - table.patched, table.effect)


def test_one_pair_and_a_finished_task_are_prompts_too(gpt2, tmp_path):
    row = ROWS[0]
    whole = gpt2.writer.patch(ROWS, "1.1")
    pair = gpt2.writer.patch(
        row["token_ids"], "1.1", **{n: row[n] for n in ("counterfactual", "target", "against")}
    )
    assert pair.effect == pytest.approx(whole.prompts[0].effect) and pair.standard_error is None
    gpt2.writer.task(ROWS, tmp_path / "t.h5", leading=0, sizes=[0])
    assert gpt2.writer.patch(graphs.load_task(tmp_path / "t.h5"), "1.1").prompts == whole.prompts


def test_one_pair_may_have_any_form_that_a_trace_takes(gpt2):
    def effect(prompt, twin, **more):
        return gpt2.writer.patch(prompt, "1.1", counterfactual=twin, target=5, against=19, **more).effect

    pair = ROWS[0]["token_ids"], ROWS[0]["counterfactual"]
    for form in (tuple, np.array, lambda ids: torch.tensor([ids]), lambda ids: {"input_ids": ids}):
        assert effect(*map(form, pair)) == effect(*pair)
    texts = "the cat saw a", "the dog saw a"
    assert effect(*([{"role": "user", "content": text}] for text in texts)) == effect(*texts, chat=True)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"source": "2.0", "receiver": "1.1"}, "1.1<v> reads the stream before the source 2.0|1.1<q> reads"),
        ({"source": "1.0", "receiver": "1.1", "side": "key"}, "reads the stream before"),
        ({"source": "0.0,2.0", "receiver": "1.1"}, "before the source 2.0"),
        ({"source": Direction(np.ones(5), 1)}, "shape \\(5,\\): give 32 numbers"),
        ({"source": Direction(VECTORS[[0, 1, 0]], 1)}, "vector 2 of the subspace is a sum"),
        ({"source": Direction(VECTORS, 9)}, "layer 9 does not exist"),
        ({"source": "0.0@verb"}, 'item 1 has no place "verb", nor have 3 more'),
        ({"source": "0.0", "at": 9}, 'item 1 has no place "9", nor have 1 more'),
        ({"source": "0.0", "receiver": "1.1@verb"}, "has no place"),
        ({"source": "0.0@changed", "donor": "mean"}, 'has no place "changed"'),
        ({"source": [Direction(vector, 1) for vector in VECTORS]}, "rows of one Direction"),
        ({"source": "1.0", "receiver": "2.1<q> 0.1<k>"}, "0.1<k> reads the stream before"),
        ({"source": "0.9"}, "head 0.9 does not exist"),
        ({"source": "L7:mlp"}, "blocks 0-2"),
        ({"source": "L1:n40"}, "neurons 0-39"),
        ({"source": "L1:f3"}, "with no dictionaries"),
        ({"source": "logits"}, "cannot be a source"),
        ({"source": "cat"}, "names no part"),
        ({"source": 1.1}, "write it as text"),
        ({"source": "0.0", "receiver": "L1:n3"}, "cannot be this receiver"),
        ({"source": "L0:mlp", "side": "key"}, "only a head has a key"),
        ({"source": "0.0", "side": "left"}, "choose query, key or value"),
        ({"source": "0.0", "at": "each"}, "is for a sweep"),
        ({}, "nothing to patch"),
        ({"prompts": [30, 31], "counterfactual": [30, 32], "twin_column": "other"}, "names a column"),
        ({"source": "0.0", "min_usable": 85}, "give a share of the rows"),
        ({"each": "neurons"}, "choose one of heads"),
        ({"each": "heads", "source": "2.0"}, "no heads after 2.0"),
        ({"each": "heads", "source": "0.0", "receiver": "logits"}, "leave out the source"),
        ({"source": "0.0", "donor": "noise"}, "choose one of twin"),
        ({"source": "0.0", "donor": "zero", "restore": True}, "leave out the donor zero"),
        ({"source": "0.0", "donor": "twin", "prompts": rows(4, twins=False)}, "no twins"),
        ({"source": "0.0", "prompts": rows(1, twins=False)}, "the mean of one prompt"),
    ],
)
def test_bad_input_is_refused_before_any_patch_is_run(gpt2, monkeypatch, asked, message):
    monkeypatch.setattr(PatchStudy, "run", None)
    with pytest.raises(ValueError, match=message):
        gpt2.writer.patch(**{"prompts": ROWS} | asked)


def test_a_stopped_sweep_resumes_and_leaves_nothing_behind(gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr("dictionaries.storage.user_cache.user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr("attribution.analysis.tasks.schedule._WORK_A_SAVE", 0)
    monkeypatch.setattr(patch_study, "_PATCHES_A_STAGE", 5)
    expected = gpt2.writer.patch(ROWS, each="heads")
    calls = interrupt(monkeypatch, PatchStudy, "_add", 4)
    with pytest.raises(KeyboardInterrupt):
        gpt2.writer.patch(ROWS, each="heads")
    assert gpt2.writer.patch(ROWS, each="heads") == expected
    assert len(calls) == 3 * 2 + 1 and not list(tmp_path.rglob("*.progress"))


def test_a_small_budget_changes_no_effect_and_too_small_a_one_is_refused(gpt2):
    def tracer(memory_gb):
        return attribution.Tracer.load(model=gpt2.model, dtype="float64", bos=True, memory_gb=memory_gb)

    expected = [one.effect for one in gpt2.writer.patch(ROWS, each="heads").sweep]
    assert [one.effect for one in tracer(0.004).patch(ROWS, each="heads").sweep] == pytest.approx(expected)
    with pytest.raises(ValueError, match="would need about"):
        tracer(0.0005).patch(ROWS, each="heads")


def test_torchrun_processes_share_the_prompts_and_report_once(gpt2, tmp_path, torchrun):
    write_rows(tmp_path / "t.jsonl", ROWS)
    done = torchrun(
        "patch", "t.jsonl", "--source=1.1", "--dtype=float64", "--json", "--bos", "--model", gpt2.model
    )
    found = [row["effect"] for row in json.loads(done.stdout)["prompts"]]
    assert found == pytest.approx(effects(gpt2.writer.patch(ROWS, "1.1"))), done.stderr


def test_the_command(qktrace, gpt2):
    write_rows("t.jsonl", ROWS)
    command = "patch t.jsonl --model model --bos"
    found = qktrace(f"{command} --source 0.1,0.2 --receiver 2.1 --side query --json")
    expected = gpt2.writer.patch(ROWS, ["0.1", "0.2"], receiver="2.1", side="query")
    assert (found["effect"], found["standard_error"]) == close((expected.effect, expected.standard_error))
    assert [row["line"] for row in found["prompts"]] == [1, 2, 3, 4]
    assert qktrace(f"{command} --source 0.1 --receiver logits").startswith(
        "Patching 0.1 from the twin, as read by logits"
    )
    for number, sweep in enumerate(["heads", "mlps", "stream", "heads --at each"]):
        assert "The largest" in qktrace(f"{command} --each {sweep} --plot map{number}.svg --out effects.csv")
        assert "fall in the metric" in Path(f"map{number}.svg").read_text()
    assert len(pandas.read_csv("effects.csv")) == len(HEADS) * sum(len(row["token_ids"]) for row in ROWS)
    np.save("probe.npy", VECTORS.numpy())
    found = qktrace(f"{command} --direction probe.npy --layer 1 --at name --json")
    assert found["effect"] == close(gpt2.writer.patch(ROWS, Direction(VECTORS, 1), at="name").effect)
    pair = "patch --model model --prompt 'the cat saw a' --counterfactual 'the dog saw a' --target ' cat'"
    assert qktrace(f"{pair} --source embeddings --json")["share"] == pytest.approx(1, abs=1e-4)
    Path("mine.csv").write_text("mine")
    assert "left as it is" in qktrace(f"{command} --source 0.1 --out mine.csv", code=2)
    assert "give --each too" in qktrace(f"{command} --source 0.1 --plot map.png", code=2)
