"""The commands, as a user types them."""

import json
import shutil
from dataclasses import asdict

import h5py
import numpy as np
import pytest
import tiny
from click.testing import CliRunner

import attribution
import graphs
from attribution import walkthrough
from attribution.cli import main


def test_train_then_trace_discloses_the_focus(qktrace):
    report = qktrace("train model --out new --tokens 600 --width 40 --k 3 --context 16 --focus 'a dog'")
    assert "40 features a layer, 3 active" in report
    for layer in attribution.Tracer.load("new").dictionaries.manifest.quality:
        assert f"{layer.variance_explained:.3f}" in report
    for output in (
        report,
        qktrace("trace 'the cat' --dictionaries new --out new.h5"),
        qktrace("info new.h5"),
    ):
        assert 'around each token of "a dog"' in output


def test_trace_suggests_token_features_unless_it_has_them(qktrace, gpt2):
    def notes(*options):
        given = ["trace", "a cat's", "--dictionaries", str(gpt2.dictionaries), "--out", "x.h5", *options]
        return CliRunner().invoke(main, given).stderr

    assert "Try --token-features" in notes()
    assert "Try --token-features" not in notes("--token-features")


def test_evaluate_prints_what_python_returns(qktrace, gpt2):
    expected = attribution.Tracer.load(gpt2.dictionaries).evaluate()
    assert qktrace("evaluate dicts --json") == asdict(expected)
    assert f"{expected.layers[1].loss_recovered:.1%}" in qktrace("evaluate dicts")


def test_features_shows_labels_imports_and_searches(qktrace, gpt2, tmp_path):
    shutil.copytree(gpt2.dictionaries, tmp_path / "mine")
    feature = gpt2.graph.feature(node := gpt2.feature(2, 8))
    assert (
        qktrace(f"features mine {node} --json")
        == qktrace(f"features g.h5 {node} --json")
        == [asdict(feature)]
    )
    card, top = qktrace(f"features mine {node}"), feature.examples[0]
    assert feature.label in card and f"|{top.activations[top.peak]:.1f}]" in card
    (tmp_path / "labels.csv").write_text("name,label\nL1:f1,zebra one\n")
    qktrace("features mine --import labels.csv")
    assert qktrace(f"features mine {node} --label 'zebra two' --json") == {
        "L1:f1": "zebra one",
        feature.name: "zebra two",
    }
    assert [row.split()[0] for row in qktrace("features mine --search ZEBRA").splitlines()[2:]] == [
        "L1:f1",
        feature.name,
    ]


def test_the_output_says_what_is_in_no_feature_and_no_edge(qktrace, crosscoder):
    assert "No dictionary in layers 1, 3" in qktrace(
        "trace 'the cat' --dictionaries dicts/layer_2 --out one.h5"
    )
    assert "Layer 1 has no dictionary" in qktrace("qk one.h5 --head 1.0 --query 2 --key 1")
    crosscoder.graph.save("crosscoder.h5")
    assert f"older features: {crosscoder.graph.provenance.added_to_older[0]:.0%}" in qktrace(
        "info crosscoder.h5"
    )


def test_trace_prints_what_info_does(qktrace, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(f"{tiny.PROMPT}\r\n".encode("utf-16"))
    traced = qktrace(
        "trace --prompt-file prompt.txt --dictionaries dicts --out new.h5 --target ' dog' --against ' cat' "
        "--max-nodes 50 --json"
    )
    assert traced == qktrace("info new.h5 --json")
    assert "".join(traced["tokens"]) == "<s>" + tiny.PROMPT
    assert (traced["nodes"], traced["edges"]) == (50, len(graphs.load("new.h5").edges()))
    assert (traced["targets"][0]["token"], traced["against"]["token"]) == (" dog", " cat")
    assert {"token", "probability"} <= traced["predictions"][0].keys()
    assert {"replacement", "completeness"} <= traced["scores"].keys()


def test_edges_and_heads_print_what_python_returns(qktrace, gpt2):
    edges = gpt2.graph.edges(head="1.2", cross_position=True, top=4)
    assert qktrace("edges g.h5 --head 1.2 --cross-position --top 4 --json") == [asdict(e) for e in edges]
    rows = qktrace("edges g.h5 --head 1.2 --cross-position --top 4").splitlines()[2:]
    for row, edge in zip(rows, edges, strict=True):
        assert edge.source in row and gpt2.graph.node(edge.target).label in row
        assert float(row.split(" 1.2 ")[1].split(",")[0]) == pytest.approx(edge.heads["1.2"], rel=0.01)
    assert qktrace("heads g.h5 --top 3 --json") == [asdict(h) for h in gpt2.graph.heads(3)]
    first = gpt2.graph.heads(1)[0]
    assert f'{first.key} "{gpt2.graph.tokens[first.key]}"' in qktrace("heads g.h5 --top 1")


@pytest.mark.parametrize(
    "options", ["", "--marginal key", "--marginal query", "--versus rest", "--versus -1"]
)
def test_qk_terms_and_remainder_add_up(qktrace, gpt2, options):
    command = f"qk g.h5 --head 1.2 --query -1 --key 3 --top 5 {options}"
    found = qktrace(f"{command} --json")
    assert found["score"] == pytest.approx(float(gpt2.oracle.clean.scores[1][2, 8, 3]))
    total = sum(term["value"] for term in found["terms"]) + found["remainder"]
    assert total == pytest.approx(found["gap"] if "versus" in options else found["score"])
    assert len(found["terms"]) == 5
    assert (found["terms"][0]["key"] or found["terms"][0]["query"]) in qktrace(command)


def test_qk_computes_what_the_file_lacks(qktrace, gpt2):
    assert ("2.1", 4, 0) not in gpt2.graph.stored_qk()
    found = qktrace("qk g.h5 --head 2.1 --query 4 --key 0 --json")
    assert found["attention"] == pytest.approx(float(gpt2.oracle.clean.patterns[2][1, 4, 0]))


def test_steer_prints_what_python_returns(qktrace, gpt2):
    nodes = [gpt2.feature(1, 4), gpt2.feature(1, 5)]
    command = f"steer g.h5 --side key --node {nodes[0]} --node {nodes[1]} --heads 1.1,1.2"
    command += " --scale=1,0,-2 --freeze-others"
    expected = gpt2.tracer.steer(
        gpt2.graph, nodes, side="key", heads="1.1,1.2", scales=[1, 0, -2], freeze_others=True
    )
    assert qktrace(f"{command} --json") == asdict(expected)
    table = qktrace(command)
    assert all(f"{change.after:.3f}" in table for change in expected.runs[2].attention)


def test_steer_says_exactly_what_it_did(qktrace, gpt2):
    unlikely = int(gpt2.oracle.clean.logits.argmin())
    gpt2.tracer.trace(tiny.PROMPT, target=unlikely, against=" cat").save("rare.h5")
    command = (
        "steer rare.h5 --side query --node L1:error@8 --node L2:error@8 --heads 1.1,2.0,2.3 --freeze-others"
    )
    lines = qktrace(command).splitlines()
    assert lines[:3] == [
        "Scaling L1:error@8 on the query side of 1.1",
        "Scaling L2:error@8 on the query side of 2.0, 2.3",
        "All heads but 1.1, 2.0, 2.3 keep their clean patterns",
    ]
    logits = gpt2.oracle.clean.logits
    first_run = next(line for line in lines if line.split()[:1] == ["1"])
    scale, probability, _, _, logit = map(float, first_run.split()[:5])
    assert (scale, probability) == pytest.approx((1, float(logits.softmax(0)[unlikely])), rel=0.05)
    assert logit == pytest.approx(float(logits[unlikely] - logits[gpt2.graph.token_ids[2]]), abs=0.005)


def test_steer_takes_every_kind_of_edit_and_saves_and_draws_the_sweep(qktrace, gpt2, tmp_path):
    command = "steer g.h5 --side key --node 2.1 --set query/L1:f3@8=2 --add L1:f4@2:5=-1 --heads 1.1"
    command += " --scale=1:-1:3 --generate 3 --plot s.svg --out g.h5"
    edits = ["2.1", attribution.Edit("L1:f3@8", "set", 2, "query"), attribution.Edit("L1:f4@2:5", "add", -1)]
    expected = gpt2.tracer.steer(gpt2.graph, edits, side="key", heads="1.1", scales=[1, 0, -1], generate=3)
    assert "Generated" in qktrace(command)
    assert graphs.load("g.h5").sweeps == [expected]
    assert "<svg" in (tmp_path / "s.svg").read_text()


def test_the_commands_about_attention_print_what_python_returns(qktrace, gpt2, setups, tmp_path):
    graph, tracer, other = gpt2.graph, gpt2.tracer, gpt2.tracer.trace("the dog saw a dog and the cat")
    other.save("other.h5")
    (tmp_path / "p.txt").write_text(
        "\n".join(prompts := [tiny.PROMPT, "a dog saw the cat", "the cat and a dog"])
    )
    float32 = attribution.Tracer.load(gpt2.dictionaries)
    for command, expected in {
        "explain g.h5 --stored-only": graph.explain(),
        "rivals g.h5 --head 1.1 --query -1": tracer.run(graph).rivals("1.1", 8, top=8),
        "together g.h5 --query 8 --key 2": tracer.together(graph, query=8, key=2),
        "compare g.h5 other.h5 --stored-only": graph.compare(other, top=8),
        "profile dicts --head 1.1 --prompts p.txt": float32.profile("1.1", prompts),
        "partners dicts --head 1.1 --feature L1:f3 --side key": float32.partners("1.1", "L1:f3", side="key"),
    }.items():
        assert qktrace(f"{command} --json") == json.loads(json.dumps(asdict(expected)))
        assert len(qktrace(command).splitlines()) > 8
    assert "Terms of head" in qktrace("compare g.h5 other.h5")
    setups("llama").graph.save("rotary.h5")
    command = "qk rotary.h5 --head 1.1 --query 8 --key 3 --by-distance --factors --plot t.png"
    assert {"by_distance", "factors"} < qktrace(f"{command} --json").keys()
    assert "effective rank" in qktrace(command) and (tmp_path / "t.png").stat().st_size


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("heads model --sort copying", {"head", "induction", "previous_token", "duplicate_token", "copying"}),
        ("composition model --kind k --plot c.png", {"source", "target", "score"}),
        ("matrix model --qk 2.1 --keys-from 0.3 --plot e.svg", {"eigenvalues", "singular_values", "entries"}),
        ("matrix model --between mlp:0 key:1.2", {"norm", "entries"}),
        ("bigrams model --token ' cat'", {"second", "probability"}),
        ("trigrams model --head 0.1", {"source", "destinations", "outs"}),
        ("pattern model 'the cat saw' --head 0.1,2.2 --value-weighted", {"tokens", "pattern"}),
        ("logit model 'the cat' --against ' dog'", {"direct", "heads", "virtual_heads"}),
        ("score model 'the cat saw' --head 1.1 --query -1 --key 1", {"composition", "terms"}),
        ("orders model --prompts p.txt", {"by_order", "loss"}),
    ],
)
def test_circuits_need_only_the_model(qktrace, tmp_path, command, keys):
    (tmp_path / "p.txt").write_text(tiny.PROMPT)
    document = qktrace(f"circuits {command} --json")
    assert keys <= (document[0] if isinstance(document, list) else document).keys()
    assert len(qktrace(f"circuits {command}").splitlines()) > 5


def test_trace_takes_every_kind_of_prompt_and_target(qktrace, gpt2, tmp_path):
    def traced(options):
        assert "Targets" in qktrace(f"trace {options} --dictionaries dicts --out x.h5 --max-nodes 20")
        return qktrace("info x.h5 --json")

    assert traced("--token-ids '[0, 5, 6]' --dtype bfloat16 --device-map auto")["token_ids"] == [0, 5, 6]
    assert "".join(traced("cat --chat")["tokens"]) == "<s>[u]cat;[a]"
    assert "".join(traced("cat --system a --prefill the")["tokens"]) == "<s>[s]a;[u]cat;[a]the"
    np.save("d.npy", vector := np.arange(32.0))
    (tmp_path / "d.json").write_text(json.dumps(vector.tolist()))
    value = float(gpt2.oracle.centre(gpt2.oracle.clean.stream[2][3]).numpy() @ vector)
    for options, name in (
        ("--target logit:7 --position 2", "logit:7"),
        ("--target L2:error@-1", "L2:error@8"),
        ("--head 2.1 --query -1 --key 3 --versus 4", "key:2.1@4"),
        *((f"--direction d.{suffix} --layer 2 --position 3", "direction:2@3") for suffix in ("npy", "json")),
    ):
        assert (output := traced(f"'{tiny.PROMPT}' {options}")["outputs"][-1])["name"] == name
    assert output["value"] == pytest.approx(value, rel=1e-4)


def test_trace_reports_a_file_of_prompts(qktrace, tmp_path):
    (tmp_path / "p.txt").write_text("the cat\na dog\n")
    command = "trace --prompts p.txt --dictionaries dicts --out many"
    assert "2 traced, 0 reused, 0 failed" in qktrace(command)
    assert [(r["path"], r["status"]) for r in qktrace(f"{command} --json")][1] == ("many/00002.h5", "reused")


def test_prune_group_paths_and_expand_print_and_save_what_python_returns(qktrace, gpt2):
    pruned = gpt2.graph.prune(40, max_edges=150)
    assert "Not saved" in qktrace("prune g.h5 --max-nodes 40")
    assert qktrace("prune g.h5 --max-nodes 40 --max-edges 150 --out s.h5 --json") == asdict(pruned.info())
    report = qktrace("info s.h5")
    assert "pruned to 40 nodes and 150 edges" in report and f"{pruned.info().layers[2].error:.0%}" in report

    grouped = gpt2.graph.group({"a=b": ["L1:error@2", "L2:error@2"]}).auto_group()
    found = qktrace("group g.h5 --set a=b=L1:error@2,L2:error@2 --auto --out g.h5 --json")
    assert found["supernodes"] == [asdict(supernode) for supernode in grouped.supernodes()]
    assert grouped.supernodes()[0].name in qktrace("group g.h5")
    edges = grouped.edges(source="a=b", grouped=True, top=20)
    assert qktrace("edges g.h5 --source a=b --grouped --json") == [asdict(edge) for edge in edges]
    assert edges[0].target in qktrace("edges g.h5 --source a=b --grouped")
    paths = grouped.paths("a=b", top=5)
    assert qktrace("paths g.h5 --source a=b --json") == [asdict(path) for path in paths]
    assert all(name in qktrace("paths g.h5 --source a=b") for name in paths[0].nodes)

    expanded = gpt2.tracer.expand(pruned, "L2:error@5", top=4)
    found = qktrace("expand s.h5 L2:error@5 --top 4 --out e.h5 --json")
    assert graphs.load("e.h5").nodes() == expanded.nodes()
    assert found["inputs"]["L2:error@5"] == [asdict(e) for e in expanded.edges(target="L2:error@5", top=4)]
    assert f"Added {len(found['added'])} nodes" in qktrace("expand s.h5 L2:error@5 --top 4")


def test_verify_prints_what_python_returns_and_exits_1_on_a_wrong_sum(qktrace, gpt2):
    expected = gpt2.tracer.verify(gpt2.graph, ablations=20, seed=3)
    assert qktrace("verify g.h5 --ablations 20 --seed 3 --json") == asdict(expected)
    assert f"{expected.edges[-1].pearson:.2f}" in qktrace("verify g.h5 --ablations 20 --seed 3")
    with h5py.File("g.h5", "r+") as file:
        file["nodes/constant"][5] += 100
    result = CliRunner().invoke(main, ["verify", "g.h5", "--ablations", "0"])
    assert (result.exit_code, result.stdout.count("FAILS")) == (1, 1)


def test_trace_replaces_an_older_graph(qktrace):
    assert qktrace("trace the --dictionaries dicts --out g.h5 --json")["tokens"] == graphs.load("g.h5").tokens


def test_the_demo_takes_any_prompt_with_no_focus_and_reuses_its_dictionaries(qktrace, monkeypatch, tmp_path):
    def train(*given, **options):
        return attribution.train(*given, **tiny.TRAINING | options | {"tokens": 1500})

    monkeypatch.setattr(walkthrough, "train", train)
    assert "empty" in qktrace("demo '' --model model --out demo", code=2)
    assert not (tmp_path / "demo" / "dictionaries").exists()
    first, second = (qktrace(f"demo '{tiny.PROMPT}' --model model --out demo") for _ in range(2))
    assert second == first.replace("just trained", "trained earlier") != first
    assert "Focus: none" in second and "by token features" in second
    assert "trained earlier" in qktrace("demo a --model model --out demo")

    result = attribution.demo("model", "demo", prompt=tiny.PROMPT)
    assert len(list(tmp_path.glob("demo/*.h5"))) == 2
    saved = graphs.load(result.graph_path)
    explained = qktrace(f"explain {result.graph_path}")
    assert explained in second and "patched" in explained
    assert all(f"Scaling {edit.node}" in second for edit in saved.sweeps[0].edits)
    for suggestion in second.partition("Go on from here")[2].splitlines()[1:4]:
        assert len(qktrace(suggestion.removeprefix("qktrace ")).splitlines()) > 3


def test_hostile_tokens_stay_text(qktrace):
    output = qktrace("trace '\x1b[2J[b]\r' --dictionaries dicts --out odd.h5") + qktrace(
        "edges odd.h5 --top 999"
    )
    assert r'1:"\x1b" 2:"["' in output
    assert not {"\x1b", "\r"} & set(output)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info missing.h5", "missing.h5 does not exist"),
        ("info dicts/manifest.json", "not a qktrace graph"),
        ("edges g.h5 --source sally", "not a node name"),
        ("edges g.h5 --head 12.3", "head 12.3 does not exist"),
        ("heads g.h5 --top -1", "--top"),
        ("qk g.h5 --head 1.1 --query 2 --key 5", "comes after"),
        ("qk g.h5 --head 1.1 --query 5 --key 2 --versus all", "neither a whole number nor 'rest'"),
        ("trace --dictionaries dicts --out x.h5", "one of a PROMPT, --prompt-file"),
        ("trace --prompt-file nothing.txt --dictionaries dicts --out x.h5", "nothing.txt does not exist"),
        ("trace the --dictionaries model --out x.h5", "has no manifest.json"),
        ("trace the --dictionaries dicts --out dicts", "not a regular file"),
        ("trace the --dictionaries dicts --out g.h5/x.h5", "is a file"),
        ("trace the --dictionaries dicts --out g.h5 --target zebra --target cow", "not one"),
        ("trace the --dictionaries dicts --out g.h5 --device gpu", "device 'gpu' cannot be used"),
        ("trace the --dictionaries dicts --out dicts/manifest.json", "is a part of dictionaries"),
        ("trace --token-ids 1,x --dictionaries dicts --out x.h5", "give whole numbers"),
        ("trace the --dictionaries dicts --out x.h5 --head 1.1", "give all three"),
        ("trace the --dictionaries dicts --out x.h5 --layer 1", "go together"),
        ("trace the --dictionaries dicts --out x.h5 --layer 1 --direction g.h5", "holds no direction"),
        ("trace the --dictionaries dicts --out x.h5 --memory-gb 1e-6", "would need about"),
        ("trace --prompts nothing.txt --dictionaries dicts --out many", "nothing.txt is not a file"),
        ("trace --prompts dicts/manifest.json --dictionaries dicts --out many", "no column named prompt"),
        ("prune g.h5 --out g.h5", "give --max-nodes"),
        ("prune g.h5 --max-nodes 2 --out g.h5", "at least 4"),
        ("group g.h5 --set cats --out g.h5", "NAME=NODE"),
        ("paths g.h5 --target key:1.1@3", "which explains logit:"),
        ("expand g.h5 L0:token@2 --out g.h5", "has no inputs"),
        ("train model --out g.h5/new", "g.h5 is a file"),
        ("train model --out new --width 99999999999", "choose a smaller width"),
        ("train model --out dicts", "already exists"),
        ("train --out new", "give a MODEL"),
        ("train --from dicts --out new", "nothing to adapt to"),
        ("train --from dicts --focus a --out new --width 99", "leave out --width"),
        ("evaluate nothing", "nothing does not exist"),
        ("features dicts L1:error@3", "not a feature's name"),
        ("features dicts L4:f1", "L4:f1 does not exist"),
        ("features dicts --label mine", "needs the names"),
        ("features dicts --scan", "only published SAEs"),
        ("features g.h5 --search cat", "only shows features by name"),
        ("train model --out new --text nothing.txt", "nothing.txt does not exist"),
        ("circuits matrix model", "give one of --qk"),
        ("circuits matrix model --ov 2.1,1.1", "do not follow one another"),
        ("circuits matrix model --between mlp:1 key:1", "comes later"),
        ("circuits matrix model --between embedding gate:1", "have no gate"),
        ("circuits matrix model --between key:0 mlp:1", "no such part"),
        ("circuits composition model --kind k --target 7.1", "head 7.1 does not exist"),
        ("circuits heads model --distance 99", "0 to 47"),
        ("steer g.h5 --side key --set L1:f3@3", "has no value"),
        ("steer g.h5 --side key --node auto --plot x.gif", "names no image"),
        ("export g.h5 --format csv --out g.h5", "a graph's own file"),
        ("annotate g.h5 dicts/manifest.json --out g.h5", "holds no annotations"),
        ("steer g.h5 --side key --node L1:error@3 --scale=1,x", "not a list of numbers"),
        ("steer g.h5 --side key --node L1:error@3 --heads 2.1", "none of them was chosen"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_loses_nothing(qktrace, tmp_path, command, message):
    before = (sorted(tmp_path.iterdir()), (tmp_path / "g.h5").read_bytes())
    assert message in qktrace(command, code=2)
    assert (sorted(tmp_path.iterdir()), (tmp_path / "g.h5").read_bytes()) == before


@pytest.mark.parametrize(
    "command",
    [
        "qk g.h5 --head {} --query 8 --key 4",
        "edges g.h5 --head {}",
        "steer g.h5 --node {} --scale 0 --controls 0",
        "circuits composition model --kind k --target {}",
        "trace 'the cat saw' --model model --head {} --query 2 --key 1 --max-nodes 5 --out h.h5",
    ],
)
@pytest.mark.sampled(2)
def test_a_command_takes_each_spelling_of_a_head(qktrace, command):
    first, *others = (qktrace(f"{command} --json".format(head)) for head in ("2.1", "L2:h1", "L2H1", "a2.h1"))
    assert first and others == [first] * 3


def test_a_target_is_a_token_or_its_logit_in_every_command(qktrace, gpt2):
    target = gpt2.graph.targets[0]
    for command in ("edges g.h5", "paths g.h5", "circuits logit model 'the cat'"):
        by_name = qktrace(f"{command} --target logit:{target.token_id} --json")
        assert by_name and qktrace(f"{command} --target '{target.token}' --json") == by_name
