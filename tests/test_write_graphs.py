"""What can be done with a graph of heads and neurons, and with writers in a graph of features."""

import gc
import json

import networkx
import pandas
import pytest
import tiny
from click.testing import CliRunner
from comparing import assert_identical

import attribution
import graphs
from attribution.cli import main
from attribution.engine.forward import ForwardPass


@pytest.fixture
def path(gpt2, tmp_path):
    gpt2.write_graph.save(tmp_path / "g.h5")
    return tmp_path / "g.h5"


def cli(*arguments, ok=True):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result.stdout


def first(graph, kind):
    return next(node for node in graph.nodes() if node.kind == kind)


def assert_conserved(graph):
    for node in (node for node in graph.nodes() if node.kind not in ("token", "position")):
        kept = sum(edge.weight for edge in graph.edges(target=node.name))
        assert kept + node.dropped + node.constant == pytest.approx(node.value, abs=1e-7)


def test_it_comes_back_whole_and_finds_its_model(gpt2, path):
    graph = graphs.load(path)
    assert_identical(graph, gpt2.write_graph)
    assert attribution.Tracer.for_graph(graph).verify(graph, ablations=0).passed


def test_a_heads_write_is_labelled_by_its_key(gpt2):
    graph = gpt2.write_graph
    for node in (node for node in graph.nodes() if node.kind == "head_key"):
        head, key = node.name.partition(":h")[2].partition("@")[0].split("k")
        assert node.label.startswith(f'head {node.layer}.{head} from "{graph.tokens[int(key)]}"')


def test_a_neuron_is_described_from_the_weights(gpt2):
    model = gpt2.write_oracle.model
    block = model.transformer.h[1]
    neuron = gpt2.writer.features.get("L1:n7")
    n_tokens = len(tiny.tokenizer())
    drives = block.mlp.c_fc(block.ln_2(model.transformer.wte.weight[:n_tokens]))[:, 7]
    written = block.mlp.c_proj.weight[7]
    logits = model.lm_head.weight[:n_tokens] @ ((written - written.mean()) * model.transformer.ln_f.weight)
    assert [token.token_id for token in neuron.driven_by[:3]] == drives.topk(3).indices.tolist()
    assert [token.token_id for token in neuron.promotes[:3]] == logits.topk(3).indices.tolist()
    assert not neuron.examples


def test_a_scan_gives_neurons_examples(gpt2):
    tracer = attribution.Tracer.load(model=gpt2.model)
    with pytest.raises(ValueError, match="--scan"):
        tracer.features.search("")
    tracer.scan_features(tokens=1500)
    assert tracer.features.search("")[0].examples
    graph = tracer.trace(tiny.PROMPT, max_nodes=400)
    assert any(graph.feature(node.name).examples for node in graph.nodes() if node.kind == "neuron")


def test_pruning_and_expanding_keep_the_sums(gpt2):
    graph = gpt2.write_graph
    small = graph.prune(25)
    assert small.info().nodes <= 25
    assert_conserved(small)
    head = first(small, "head_key")
    larger = gpt2.writer.expand(small, head.name, top=4)
    assert len(larger.edges(target=head.name)) > len(small.edges(target=head.name))
    assert_conserved(larger)
    assert gpt2.writer.verify(larger, ablations=0).passed


def test_expanding_an_mlp_opens_its_neurons(gpt2):
    graph = gpt2.write_graph
    mlp = first(graph, "mlp")
    opened = gpt2.writer.expand(graph, mlp.name, top=3)
    parts = [n for n in opened.nodes() if (n.layer, n.position) == (mlp.layer, mlp.position)]
    parts = [node for node in parts if node.kind in ("neuron", "mlp", "mlp_rest")]
    assert sorted(node.kind for node in parts) == ["mlp_rest", "neuron", "neuron", "neuron"]
    assert sum(node.effect for node in parts) == pytest.approx(mlp.effect)
    assert_conserved(opened)


@pytest.mark.parametrize("kind", ["head_key", "mlp", "neuron"])
def test_a_write_can_be_the_target(gpt2, kind):
    name = first(gpt2.write_graph, kind).name
    graph = gpt2.writer.trace(tiny.PROMPT, target=name, max_nodes=40)
    assert graph.outputs[0].name == name and graph.edges(target=name)
    assert_conserved(graph)
    assert gpt2.writer.verify(graph, ablations=2).passed


def test_query_and_key_edges_add_up_to_the_score(gpt2):
    graph = gpt2.write_graph
    edge = graph.qk_edges(top=1)[0]
    score = graph.qk(edge.head, edge.query, edge.key).score
    for side in ("query", "key"):
        edges = graph.qk_edges(side=side, target=edge.target)
        assert sum(edge.weight for edge in edges) == pytest.approx(score, abs=1e-4)


def test_a_graph_of_features_shows_the_same_writers(gpt2):
    ours = gpt2.tracer.qk(gpt2.graph, "2.1", 8, 4, versus=2, basis="writes")
    theirs = gpt2.writer.qk(gpt2.write_graph, "2.1", 8, 4, versus=2)
    assert (ours.queries, ours.keys) == (theirs.queries, theirs.keys)
    assert ours.values == pytest.approx(theirs.values)
    mixed = gpt2.tracer.qk(gpt2.graph, "2.1", 8, 4, versus=2, basis="writes,features")
    assert mixed.queries == ours.queries and mixed.marginal("query") == pytest.approx(ours.marginal("query"))
    with pytest.raises(ValueError, match="no features without dictionaries"):
        gpt2.writer.qk(gpt2.write_graph, "2.1", 8, 4, basis="features")


def test_no_explanation_ends_at_an_error(setups):
    stories = [story for family in ("neox", "gemma2") for story in setups(family).graph.explain().heads]
    led = [story.reasons for story in stories if story.reasons.error_sides]
    assert led
    for reasons in led:
        sides = {side for term in reasons.writers for side in ("query", "key") if getattr(term, side)}
        assert sides == set(reasons.error_sides)


def test_features_can_be_read_by_their_effect(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, max_nodes=60, reading="effect")
    assert gpt2.tracer.verify(graph, ablations=2).passed
    for node in (node for node in graph.nodes() if node.kind == "feature"):
        assert node.value == pytest.approx(node.effect, abs=1e-9)


def test_every_command_reads_it(gpt2, path, tmp_path):
    story = gpt2.write_graph.explain().heads[0]
    triple = "--head", story.head, "--query", story.query, "--key", story.key
    assert f"head {story.head} from" in cli("edges", path)
    assert "query" in cli("edges", path, "--side", "query")
    assert story.head in cli("explain", path) and story.head in cli("heads", path)
    assert "logit:" in cli("paths", path)
    assert ":mlp@" in cli(
        "qk", path, "--head", "2.1", "--query", 8, "--key", 4, "--versus", "rest", "--marginal", "key"
    )
    assert ":n" in cli("qk", path, "--head", "2.1", "--query", 8, "--key", 4, "--neurons", 5, "--top", 200)
    assert json.loads(cli("rivals", path, *triple, "--json"))["head"] == story.head
    assert "control" in cli("steer", path, "--side", "key", "--node", "auto", "--scale", "0")
    cli("prune", path, "--max-nodes", 30, "--out", tmp_path / "small.h5")
    cli("verify", tmp_path / "small.h5")
    assert "Driven by" in cli("features", "--model", gpt2.model, "L1:n7")


def test_every_export_has_its_nodes(gpt2, tmp_path):
    graph = gpt2.write_graph
    names = {node.name for node in graph.nodes()}
    assert set(networkx.read_graphml(graph.export(tmp_path / "g.graphml")[0])) == names
    assert set(pandas.read_csv(graph.export(tmp_path / "g", "csv")[0]).iloc[:, :2].stack()) == names
    document = json.loads(graph.export(tmp_path / "g.json")[0].read_text())
    ids = {node["node_id"] for node in document["nodes"]}
    assert len(ids) == len(names) and {link["source"] for link in document["links"]} <= ids


def test_results_are_data_frames_and_tables(gpt2):
    graph = gpt2.write_graph
    node = graph.nodes(1)[0].name
    assert graph.nodes().to_pandas()["effect"].tolist() == [node.effect for node in graph.nodes()]
    assert graph.edges(top=7).to_pandas()["weight"].tolist() == [edge.weight for edge in graph.edges(top=7)]
    assert len(graph.loadings().to_pandas()) == len(graph.loadings()) > 0
    matrix = graph.qk(*graph.stored_qk()[0])
    assert matrix.to_pandas()["value"].sum() == pytest.approx(matrix.score, abs=1e-4)
    sweep = gpt2.writer.steer(graph, "L1:h2@8", side="residual", scales=[0, 2])
    assert sweep.to_pandas()["probability"].tolist() == [run.probability for run in sweep.runs]
    for result in (graph.nodes(3), graph.explain(), graph.info(), matrix, sweep):
        assert "<table" in result._repr_html_()
    marked = graph.annotate(labels={node: "<script>x</script>"}).nodes(3)._repr_html_()
    assert "&lt;script&gt;" in marked and "<script>" not in marked


def test_a_traced_write_has_a_gradient_by_its_own_score(gpt2):
    graph = gpt2.writer.trace(tiny.PROMPT, target="L2:h1k4@8", max_nodes=20)
    matrix = gpt2.writer.qk(graph, "2.1", 8, 4)
    assert matrix.gradient_row[4] == pytest.approx(graph.outputs[0].value * (1 - matrix.attention))


def test_edges_into_several_logits_rank_by_their_probabilities(gpt2):
    graph = gpt2.writer.trace(tiny.PROMPT, max_nodes=60)
    worth = {f"logit:{target.token_id}": target.probability for target in graph.targets}
    sizes = [abs(edge.weight) * worth.get(edge.target, 1) for edge in graph.edges()]
    assert len(worth) > 1 and sizes == sorted(sizes, reverse=True)
    kept = {(edge.source, edge.target) for edge in graph.prune(max_edges=100).edges()}
    assert {(edge.source, edge.target) for edge in graph.edges(top=30)} <= kept


def test_the_writers_that_are_picked_raise_the_keys_score(gpt2):
    for key in range(1, 8):
        graph = gpt2.writer.trace(tiny.PROMPT, target=attribution.AttentionScore("2.2", 8, key), max_nodes=20)
        (run,) = gpt2.writer.steer(graph, "auto", side="key", scales=[0], controls=0).runs
        (change,) = (change for change in run.attention if (change.query, change.key) == (8, key))
        assert change.after < change.before


def test_a_supernodes_effect_is_the_slope_of_scaling_its_writes(gpt2):
    graph = gpt2.write_graph
    names = [next(n.name for n in graph.nodes() if (n.kind, n.layer) == ("head_key", i)) for i in range(3)]
    below, above = gpt2.writer.steer(graph, names, side="residual", scales=[0.9999, 1.0001], controls=0).runs
    (supernode,) = graph.group({"three": names}).supernodes()
    assert supernode.effect == pytest.approx((above.logit - below.logit) / 2e-4, rel=1e-4)


def test_a_head_whose_inputs_were_all_pruned_can_still_be_asked_about(gpt2):
    graph = gpt2.writer.trace(tiny.PROMPT, target=5, max_nodes=30)
    for row in graph.loadings(5):
        found = gpt2.writer.together(graph, query=row.query, key=row.key)
        assert row.head in [head.head for head in found.heads]


def test_the_whole_effect_does_not_depend_on_the_budget(gpt2):
    small, large = (gpt2.writer.trace(tiny.PROMPT, target=5, max_nodes=n).info().layers for n in (5, 25))
    assert [layer.effect for layer in small] == pytest.approx([layer.effect for layer in large])


def test_an_opened_mlp_keeps_its_annotations_and_compares_as_a_whole(gpt2):
    name = first(gpt2.write_graph, "mlp").name
    graph = gpt2.write_graph.annotate(pinned=[name], labels={name: "mine"})
    opened = gpt2.writer.expand(graph, name, top=1)
    rest = name.replace("mlp", "mlp_rest")
    assert opened.annotations.pinned == [rest] and opened.annotations.labels == {rest: "mine"}
    ends = [
        end.name for edge in gpt2.writer.compare(graph, opened).edges for end in (edge.source, edge.target)
    ]
    assert ends and not any("mlp_rest" in end or ":n" in end for end in ends)


@pytest.mark.parametrize("tracer", ["tracer", "writer"])
def test_a_trace_frees_its_forward_pass_without_waiting_for_the_collector(gpt2, tracer):
    def passes():
        return sum(type(found) is ForwardPass for found in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = passes()
        getattr(gpt2, tracer).trace(tiny.PROMPT, max_nodes=40)
        assert passes() == before
    finally:
        gc.enable()
