"""Graphs of transcoders, attention SAEs and multi-token transcoders, against the plain oracle."""

import pytest
import tiny
import torch
from patching import Patcher, logit_difference, rows
from transcoded import TARGET
from transcoder_oracle import kind_of
from write_oracle import parsed

import graphs
from attribution import Edit
from attribution.tracing import stored_terms
from graphs.schema.names import NodeName

pytestmark = [
    pytest.mark.filterwarnings("ignore:on this prompt"),
    pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning"),
]

TWIN = "the dog saw a cat and the cat"
TRANSCODED = ["attn_feature", "attn_error", "attn_rest", "mlp_feature", "mlp_error", "skip"]


def close(actual, expected, scale=None):
    """Llama-like models keep their rotations in float32."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    scale = float(expected.abs().max()) if scale is None else scale
    torch.testing.assert_close(
        torch.as_tensor(actual, dtype=torch.float64), expected, rtol=0, atol=1e-6 * scale + 1e-12
    )


def logit(seen):
    return seen.uncapped[-1, TARGET] - seen.uncapped[-1].mean()


def one_of_each(graph):
    """The node of each kind with most effect, in each block."""
    return list({(n.kind, n.layer): n for n in reversed(graph.nodes()) if n.kind in TRANSCODED}.values())


def gradient_by_unit(oracle, name, gradients):
    """What the target's gradient finds in all that a component writes."""
    block, _, _, position = parsed(name)
    later = sum(gradients[own, "mlp"][position] @ write for own, write in oracle.later_writes(name).items())
    return gradients[block, kind_of(name)][position] @ oracle.transcoded[name] + later


def real_gradients(oracle):
    return {key: oracle.gradient_at(*key, logit) for key in oracle.plains}


def test_components_are_the_sources_own_and_add_up_to_the_stream(transcoded):
    oracle = transcoded.oracle
    found = tiny.on_host(transcoded.tracer.run(tiny.PROMPT).components(tiny.N_LAYERS, neurons=False))
    kinds = {name: NodeName.parse(name).kind.word for name in found}
    assert {name for name in found if kinds[name] in TRANSCODED} == oracle.transcoded.keys()
    close(
        torch.stack([found[name] for name in oracle.transcoded]),
        torch.stack([oracle.vector(name, tiny.N_LAYERS) for name in oracle.transcoded]),
    )
    last = sum(vector for name, vector in found.items() if name.endswith("@8"))
    close(last, oracle.centre(oracle.clean.stream[tiny.N_LAYERS][8]))
    plain = {(parsed(name)[0], kind_of(name)) for name in found if kinds[name] in ("head_key", "mlp")}
    assert len(plain) + len(oracle.plains) == 2 * tiny.N_LAYERS and plain.isdisjoint(oracle.plains)


def test_effects_are_the_real_gradient_times_all_that_a_component_writes(transcoded):
    gradients = real_gradients(transcoded.oracle)
    nodes = [node for node in transcoded.graph.nodes() if node.kind in TRANSCODED]
    close(
        [node.effect for node in nodes],
        [gradient_by_unit(transcoded.oracle, node.name, gradients) for node in nodes],
    )


@pytest.mark.parametrize("reading", ["effect", "encoder"])
def test_edges_and_their_head_loadings_are_autograd_through_one_frozen_sublayer(transcoded, reading):
    oracle = transcoded.oracle
    graph = transcoded.tracer.trace(tiny.PROMPT, target=TARGET, max_nodes=300, reading=reading)
    opened = [node.name for node in graph.nodes() if node.kind == "neuron"]
    gradients = real_gradients(oracle)
    n_checked = 0
    for node in one_of_each(graph):
        key = node.layer, kind_of(node.name)
        vector = oracle.transcoded[node.name]
        along = gradients[key][node.position] if reading == "effect" else vector
        if node.kind.endswith("feature"):
            value = gradient_by_unit(oracle, node.name, gradients) if reading == "effect" else node.activation
            along = value * vector / vector.square().sum()
        edges = [edge for edge in graph.edges(target=node.name, top=None) if "mlp_rest" not in edge.source]
        close(node.value, along @ vector)
        for head in [None, *range(tiny.N_HEADS)] if key[1] == "attention" else [None]:
            x = oracle.stream_into(*key).detach().requires_grad_()
            (read,) = torch.autograd.grad(along @ oracle.parts(*key, x, head)[node.name], x)
            expected = [
                read[parsed(e.source)[3]] @ oracle.vector(e.source, node.layer, opened) for e in edges
            ]
            found = [e.weight if head is None else e.heads.get(f"{node.layer}.{head}", 0.0) for e in edges]
            close(found, expected, scale=sum(abs(edge.weight) for edge in edges))
        n_checked += len(edges)
    assert n_checked > 30


@pytest.mark.parametrize("options", [{}, {"reading": "decoder"}, {"counterfactual": TWIN, "steps": 2}])
def test_a_saved_graph_verifies(transcoded, options, tmp_path):
    transcoded.tracer.trace(tiny.PROMPT, target=TARGET, max_nodes=200, **options).save(tmp_path / "g.h5")
    result = transcoded.tracer.verify(graphs.load(tmp_path / "g.h5"), ablations=10 * (not options))
    assert result.passed and max(check.worst for check in result.sums) < 1e-5


def test_qk_terms_are_the_scores_second_derivative_between_two_components(transcoded):
    oracle = transcoded.oracle
    matrix = transcoded.tracer.qk(transcoded.graph, "2.1", 8, 6)
    close(matrix.values.sum(), oracle.clean.scores[2][1, 8, 6], scale=abs(matrix.values).sum())
    zeros = torch.zeros_like(oracle.clean.stream[2])

    def score(query, key):
        x = zeros.index_put((torch.tensor([8, 6]),), torch.stack([query, key]))
        return oracle.frozen(2, x).scores[2][1, 8, 6]

    terms = [t for t in matrix.terms() if {t.query.name, t.key.name} <= oracle.transcoded.keys()][:4]
    sides = [(oracle.vector(term.query.name, 2), oracle.vector(term.key.name, 2)) for term in terms]
    expected = [score(q, k) - score(q, 0 * k) - score(0 * q, k) + score(0 * q, 0 * k) for q, k in sides]
    assert len(terms) == 4
    close([term.value for term in terms], expected)
    contrast = transcoded.tracer.qk(transcoded.graph, "2.1", 8, 6, versus=5)
    scores = oracle.clean.scores[2][1, 8]
    close(contrast.values.sum(), scores[6] - scores[5], scale=abs(contrast.values).sum())


def test_a_large_stored_matrix_lists_the_leading_features_and_sums_the_others(transcoded_sets, monkeypatch):
    transcoded = transcoded_sets("gpt2", "cross-layer")
    monkeypatch.setattr(stored_terms, "_LONGEST_SIDE", 10)
    monkeypatch.setattr(stored_terms, "_LISTED", 1)
    monkeypatch.setattr(stored_terms, "_TRIPLES", 1)
    graph = transcoded.tracer.trace(tiny.PROMPT, target=TARGET, max_nodes=100)
    story = max(graph.explain().heads, key=lambda story: story.head)
    where = story.head, story.query, story.key
    stored = graph.qk(*where)
    whole = transcoded.tracer.qk(graph, *where)
    assert (
        "rest" in {component.kind for component in stored.queries} and stored.values.size < whole.values.size
    )
    values = {(term.query.name, term.key.name): term.value for term in whole.terms()}
    listed = [term for term in stored.terms() if "rest" not in (term.query.kind, term.key.kind)]
    close([term.value for term in listed], [values[term.query.name, term.key.name] for term in listed])
    assert listed[0].value == pytest.approx(whole.terms(1)[0].value)
    assert transcoded.tracer.verify(graph, ablations=0).passed


def without(oracle, name, amount=1.0):
    """The real model's pass, less that much of all that a component writes."""
    block, _, _, position = parsed(name)

    def placed(vector):
        return torch.zeros_like(oracle.clean.stream[0]).index_put((torch.tensor(position),), -amount * vector)

    if kind_of(name) == "attention":
        return oracle.run(written={block: placed(oracle.transcoded[name])})
    writes = {block: oracle.transcoded[name], **oracle.later_writes(name)}
    return oracle.run({own + 1: lambda x, write=write: x + placed(write) for own, write in writes.items()})


def test_steering_and_ablating_take_out_all_that_a_component_writes(transcoded):
    oracle = transcoded.oracle
    for node in [node for node in one_of_each(transcoded.graph) if node.layer < 2]:
        sweep = transcoded.tracer.steer(transcoded.graph, node.name, side="residual", scales=[-1], controls=1)
        close(sweep.runs[0].logit, logit(without(oracle, node.name, 2)), scale=1)
    ablations = [
        row
        for row in transcoded.tracer.verify(transcoded.graph, ablations=12).ablations
        if row.node in oracle.transcoded
    ]
    close(
        [row.measured for row in ablations],
        [logit(oracle.clean) - logit(without(oracle, r.node)) for r in ablations],
    )


def test_an_edit_of_a_key_moves_the_score_by_the_features_marginal(transcoded_once):
    matrix = transcoded_once.tracer.qk(transcoded_once.graph, "2.1", 8, 6)
    term = next(term for term in matrix.terms(marginal="key") if term.key.kind.endswith("feature"))
    sweep = transcoded_once.tracer.steer(
        transcoded_once.graph, term.key.name, side="key", heads="2.1", scales=[0], controls=1
    )
    changes = {(change.query, change.key): change.after for change in sweep.runs[0].attention}
    close(changes[8, 6], term.attention_without)


def test_generating_with_a_feature_set_is_the_same_with_the_cache_and_without(transcoded_once):
    kind = (
        "attn_feature"
        if any(plain.kind == "attention" for plain in transcoded_once.plains)
        else "mlp_feature"
    )
    edit = Edit(transcoded_once.node(kind).partition("@")[0] + "@3:", "set", 300.0)
    options = {"side": "residual", "scales": [0, 1], "controls": 0, "generate": 4}
    cached, whole = (
        transcoded_once.tracer.steer(transcoded_once.graph, edit, **options, use_cache=own)
        for own in (True, False)
    )
    assert [run.continuation for run in cached.runs] == [run.continuation for run in whole.runs]
    assert cached.runs[0].continuation != cached.runs[1].continuation


def test_any_component_can_be_the_target_and_be_expanded(transcoded_once):
    tracer = transcoded_once.tracer
    for node in [node for node in one_of_each(transcoded_once.graph) if node.layer == 1]:
        graph = tracer.trace(tiny.PROMPT, target=node.name, max_nodes=40)
        close(graph.outputs[0].value, transcoded_once.oracle.transcoded[node.name].square().sum())
        assert tracer.verify(graph, ablations=0).passed
        source = next(own.name for own in graph.nodes() if own.kind == "token")
        sweep = tracer.steer(graph, source, side="residual", scales=[1, 1.00001], controls=0)
        clean, nudged = (run.value for run in sweep.runs)
        assert clean == pytest.approx(graph.outputs[0].value)
        assert (nudged - clean) / 1e-5 == pytest.approx(graph.node(source).effect, rel=1e-3)
    small = tracer.trace(tiny.PROMPT, target=TARGET, max_nodes=12)
    larger = tracer.expand(small, node.name, top=5)
    assert len(larger.nodes()) > len(small.nodes()) and tracer.verify(larger, ablations=0).passed


def replacement_edges(oracle, target):
    """Autograd in circuit-tracer's replacement model, where an MLP passes on only its skip term."""
    handles = {}
    x = oracle.clean.stream[0].detach().requires_grad_()
    handles[-1] = x
    inputs = {}
    for block in range(tiny.N_LAYERS):
        plain = oracle.plains[block, "mlp"]
        attention = oracle.places(block, "attention", x)["write"]
        places = oracle.places(block, "mlp", x if oracle.parallel else x + attention)
        inputs[block] = places[plain.reads]
        skip = 0 * x if plain.skip is None else oracle.to_stream(plain, plain.skip(inputs[block]))
        handles[block] = (places["write"] - skip).detach().requires_grad_()
        x = x + attention + skip + handles[block]
    if target.startswith("logit"):
        value = logit(oracle.frozen(tiny.N_LAYERS, x))
    else:
        block, _, (feature,), position = parsed(target)
        value = oracle.plains[block, "mlp"].pre(inputs[block])[position, feature]
    read = dict(
        zip(handles, torch.autograd.grad(value, list(handles.values()), materialize_grads=True), strict=True)
    )

    def weight(name):
        block, unit, _, position = parsed(name)
        if unit in ("token", "position"):
            return read[-1][position] @ oracle.components[name]
        writes = {block: oracle.transcoded[name], **oracle.later_writes(name)}
        return sum(read[own][position] @ write for own, write in writes.items())

    return weight


@pytest.mark.parametrize("kind", ["heads", "cross-layer"])
@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma3"])
def test_edges_through_attention_are_autograd_in_the_replacement_model(transcoded_sets, name, kind):
    transcoded = transcoded_sets(name, kind)
    features = [name for name in transcoded.oracle.transcoded if parsed(name)[1] == "t"]
    targets = [next(n for n in features if n[1] + n[-2:] == place) for place in ("2@8", "1@6")] + [
        f"logit:{TARGET}"
    ]
    found = transcoded.tracer.run(tiny.PROMPT).edges_through_attention(targets)
    assert found.targets == targets and set(features) < set(found.sources)
    for target, column in zip(targets, found.weights.T.cpu(), strict=True):
        close(column, list(map(replacement_edges(transcoded.oracle, target), found.sources)))
    crossing = [row for row, name in enumerate(found.sources) if name in features and not name.endswith("@8")]
    assert found.weights[crossing, 0].abs().max() > 1e-4


def test_a_multi_token_feature_that_is_weak_in_the_twin_is_not_taken_as_absent(transcoded_sets):
    transcoded = transcoded_sets("gpt2", "mtc")
    graph = transcoded.tracer.trace(tiny.PROMPT, counterfactual=TWIN, target=TARGET, max_nodes=None, steps=2)
    twin = type(transcoded.oracle)(transcoded.model, graph.provenance.counterfactual, transcoded.plains)
    n_weak = 0
    for node in (node for node in graph.nodes() if node.kind == "attn_feature"):
        block, _, (feature,), position = parsed(node.name)
        in_twin = twin.clean_activations[block, "attention"][position, feature]
        close(node.twin_activation, float(in_twin))
        n_weak += in_twin != 0 and not twin.strongest(twin.plains[block, "attention"])[position, feature]
    assert n_weak


def test_a_task_ranks_features_and_keeps_them_in_real_runs(transcoded_once):
    given = rows(4)
    task = transcoded_once.tracer.task(given, estimate="gradient", leading=2, sizes=[])
    assert task.accounts[0].terms[0].basis == "features" and any(
        edge.basis == "features" for edge in task.edges
    )

    def oracle_of(ids):
        return type(transcoded_once.oracle)(transcoded_once.model, [0, *ids], transcoded_once.plains)

    top = task.features[0]
    effects = []
    for row in (given[own.line - 1] for own in task.prompts if not own.held_out):
        own, twin = oracle_of(row["token_ids"]), oracle_of(row["counterfactual"])
        own.twin, twin.twin = twin, own
        measured = logit_difference(row)
        gradients = {
            key: own.gradient_at(*key, lambda seen, m=measured: m(seen.uncapped[-1])) for key in own.plains
        }
        totals = [
            sum(
                gradient_by_unit(side, name, gradients)
                for name in side.transcoded
                if name.startswith(f"{top.name}@")
            )
            for side in (own, twin)
        ]
        effects.append(float(totals[0] - totals[1]))
    close(top.effect, sum(effects) / len(effects))


@pytest.mark.parametrize("kind", ["heads", "cross-layer"])
def test_with_no_feature_and_no_error_kept_every_mlp_writes_what_the_twins_does(transcoded_sets, kind):
    transcoded = transcoded_sets("gemma3", kind)
    given = rows(4)
    task = transcoded.tracer.task(given, estimate="gradient", leading=0, sizes=[])
    patcher = Patcher(transcoded.model)
    norms = [block.post_feedforward_layernorm for block in patcher.blocks]
    kept = []
    whole = []
    for row in (given[own.line - 1] for own in task.prompts if own.held_out):
        written = {}
        hooks = [
            norm.register_forward_hook(lambda norm, _, y, w=written: w.setdefault(norm, y)) for norm in norms
        ]
        twin, patched = (patcher.of(row[side])[0] for side in ("counterfactual", "token_ids"))
        for hook in hooks:
            hook.remove()
        measured = logit_difference(row)
        kept.append(float(measured(patched) - measured(twin)))
        whole.append(float(measured(patcher.of(row["token_ids"])[0]) - measured(twin)))
    assert task.feature_faithfulness[0].alone == pytest.approx(sum(kept) / sum(whole), abs=1e-4)
