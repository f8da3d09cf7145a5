"""A task's figures, against plain hooks on the real model."""

from statistics import fmean, stdev

import numpy as np
import pytest
import tiny
import torch
from oracle import Oracle, StockSaes
from patching import HEADS, Patcher, halves, logit_difference, rows

import attribution
import graphs

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

ROWS = rows()


def with_heads(patcher, given, kept):
    def runs(row):
        twin, z, _ = patcher.of(row["counterfactual"])
        return (
            patcher.of(row["token_ids"])[0],
            patcher.patched(row["token_ids"], set(HEADS) - set(kept), z),
            twin,
        )

    return ratio(given, runs)


def ratio(given, runs):
    """`runs` gives a row's logits on the prompt, with the circuit, and on the baseline."""
    clean, kept, baseline = np.array(
        [[float(logit_difference(row)(x)) for x in runs(row)] for row in given]
    ).T
    return (kept - baseline).mean() / (clean - baseline).mean()


def test_effects_patching_and_faithfulness_are_those_of_plain_hooks(family):
    task = family.writer.task(ROWS, steps=2, leading=3, sizes=[0, 3, 12], keep=["0.1", "2.3"])
    patcher = Patcher(family.model)
    chosen, held_out = halves(task, ROWS)
    pairs = [(row["token_ids"], row["counterfactual"], logit_difference(row)) for row in chosen]
    effects = torch.stack([patcher.head_effects(*pair, 2).sum(1).flatten() for pair in pairs])
    by_head = {row.head: row for row in task.heads}
    assert [by_head[head].effect for head in HEADS] == pytest.approx(effects.mean(0).tolist(), abs=1e-5)
    assert [by_head[head].spread for head in HEADS] == pytest.approx(effects.std(0).tolist(), abs=1e-5)
    real = [abs(row.patched) for row in task.heads[:3]]
    claims = [abs(row.effect * (row.patched or row.effect)) for row in task.heads]
    assert real == sorted(real, reverse=True) and claims[3:] == sorted(claims, reverse=True)[3:]
    assert [account.head for account in task.accounts] == [row.head for row in task.heads[:3]]
    assert task.metric.prompt == pytest.approx(
        fmean(logit_difference(r)(patcher.of(r["token_ids"])[0]) for r in ROWS), abs=1e-5
    )

    for row in task.heads[:3]:
        falls = [
            m(patcher.of(ids)[0]) - m(patcher.patched(ids, [row.head], patcher.of(twin)[1]))
            for ids, twin, m in pairs
        ]
        assert row.patched == pytest.approx(fmean(falls), abs=1e-5)
    top = [row.head for row in task.heads]
    expected = [with_heads(patcher, held_out, top[:size]) for size in (0, 3)]
    assert [point.value for point in task.faithfulness] == pytest.approx([*expected, 1], abs=1e-4)
    assert task.kept == pytest.approx(with_heads(patcher, held_out, ["0.1", "2.3"]), abs=1e-4)

    for account in task.accounts:
        assert sum(route.effect for route in account.routes) == pytest.approx(account.effect, abs=1e-6)


def test_each_prompt_gets_the_steps_that_close_its_own_sum(gpt2, monkeypatch):
    monkeypatch.setattr("attribution.engine.integrated_gradients._TOLERANCE", 0.002)
    task = gpt2.writer.task(ROWS, held_out=0, leading=0)
    traced = [
        gpt2.writer.trace(
            row["token_ids"],
            counterfactual=row["counterfactual"],
            metric="logit",
            max_nodes=10,
            target=row["target"],
            against=row["against"],
        ).provenance
        for row in ROWS
    ]
    assert min(made.steps for made in traced) < max(made.steps for made in traced) == task.steps
    assert task.embedding_effect == pytest.approx(fmean(made.embedding_effect for made in traced))


def test_a_task_gives_and_stores_a_traces_warnings_about_dictionaries(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("attribution.tracing.fit._ERROR_RATIO", 0)
    with pytest.warns(UserWarning, match="variance explained is far from what is usual"):
        task = gpt2.tracer.task(ROWS[:3], tmp_path / "t.h5", held_out=0, leading=0, estimate="gradient")
    with pytest.warns(UserWarning, match="variance explained"):
        (message, *_) = gpt2.tracer.trace(ROWS[0]["token_ids"], max_nodes=20).provenance.warnings
    stored = graphs.load_task(tmp_path / "t.h5").warnings
    assert f"{message} ({task.unit} 1; 3 of 3 prompts have a warning)" in stored


def test_a_route_is_what_patching_that_input_alone_gives_for_a_small_change(tmp_path):
    """The twin's token is nearly the prompt's, so each route is a derivative that steering can measure."""
    model = tiny.model("llama")
    with torch.no_grad():
        table = model.get_input_embeddings().weight
        table[31] = table[30] + 1e-4 * table[31]
    tracer = attribution.Tracer.load(model=model.double(), tokenizer=tiny.tokenizer())
    row = {
        "token_ids": [40, 30, 41, 42, 43],
        "counterfactual": [40, 31, 41, 42, 43],
        "target": 5,
        "against": 9,
    }
    task = tracer.task([row], held_out=0, estimate="gradient", leading=4)
    for account in task.accounts:
        for route in account.routes:
            edit = attribution.Edit(account.head, "twin", side=route.side)
            clean, patched = tracer.steer(task.example, edit, scales=[1, 0], controls=0).runs
            assert route.effect == pytest.approx(clean.logit - patched.logit, rel=0.02, abs=1e-9)


@pytest.mark.parametrize("name", ["gpt2", "neox", "llama", "gemma2", "olmo2"])
def test_the_mean_graphs_edges_add_up_to_its_nodes(setups, name, monkeypatch):
    monkeypatch.setattr("attribution.analysis.tasks.means._NODES", 1000)
    monkeypatch.setattr("attribution.analysis.tasks.mean_graph._EDGES", 10**6)
    task = setups(name).writer.task(ROWS[:4], held_out=0, steps=1, leading=1)
    assert {edge.through for edge in task.edges} == {"query", "key", "value", "MLP", "residual"}
    incoming = dict.fromkeys((node.name for node in task.nodes if node.depth), 0.0)
    for edge in (edge for edge in task.edges if edge.target != "metric"):
        incoming[edge.target] += edge.weight
    expected = {node.name: node.effect for node in task.nodes if node.depth}
    assert incoming == pytest.approx(expected, abs=1e-7)
    of_head = sum(node.effect for node in task.nodes if node.name.startswith("L1:h2@"))
    assert of_head == pytest.approx(next(row.effect for row in task.heads if row.head == "1.2"))


def test_looks_and_pairs_are_those_of_each_prompts_own_attention_and_terms(gpt2):
    given = [{**row, "roles": {"first": 3, "second": 6}} for row in ROWS]
    task = gpt2.tracer.task(given, held_out=0, steps=1, leading=12)
    account = next(own for own in task.accounts if own.terms and own.head[0] != "0" and own.key != own.query)
    layer, head = map(int, account.head.split("."))

    def position(place, row):
        named = {"first": 3, "first+1": 4, "second": 6, "second+1": 7, "last": -1, "sink": 0}
        return named[place] if place in named else int(place)

    usable = [row for row in given if "-" not in account.query + account.key]
    assert usable
    patterns = [
        Oracle(gpt2.model, StockSaes({}, False), [0, *row["token_ids"]]).clean.patterns for row in usable
    ]
    where = [(position(account.query, row), position(account.key, row)) for row in usable]
    look = next(look for look in account.looks if look.key == account.key)
    assert look.attention == pytest.approx(
        fmean(p[layer][head][cell] for p, cell in zip(patterns, where, strict=True))
    )

    for terms in account.terms:
        matrices = [
            gpt2.tracer.run(row["token_ids"]).qk(account.head, *cell, versus="rest", basis=terms.basis)
            for row, cell in zip(usable, where, strict=True)
        ]
        assert terms.gap == pytest.approx(fmean(matrix.gap for matrix in matrices))
        assert terms.error == pytest.approx(fmean(matrix.sums()["error"] for matrix in matrices), abs=1e-9)
    pair = account.terms[0].pairs[0]
    matrices = [
        gpt2.tracer.run(row["token_ids"]).qk(account.head, *cell, versus="rest")
        for row, cell in zip(usable, where, strict=True)
    ]
    found = []
    for matrix in matrices:
        terms = [
            t for t in matrix.terms() if t.value > 0 and t.query.kind != "error" and t.key.kind == "feature"
        ]
        found += [t.value for t in terms[:5] if (t.query.identity, t.key.identity) == (pair.query, pair.key)]
    assert (pair.share, pair.mean) == pytest.approx((len(found) / len(usable), fmean(found)))


def test_without_twins_the_baseline_is_the_mean_at_each_place_from_the_end(gpt2):
    given = rows(twins=False)
    task = gpt2.writer.task(given, estimate="gradient", leading=2, sizes=[12], keep="0.1,1.2")
    patcher = Patcher(gpt2.model)
    outputs = [torch.stack(patcher.of(row["token_ids"])[1]) for row in given]

    def mean_for(row):
        n = len(row["token_ids"])
        from_end = [
            torch.stack([z[:, :, -i] for z in outputs if z.shape[2] > i]).mean(0) for i in range(n, 0, -1)
        ]
        return torch.stack([outputs[0][:, :, 0], *from_end], dim=2)

    chosen, _ = halves(task, given)
    for row in task.heads[:2]:
        falls = [
            logit_difference(own)(
                patcher.of(own["token_ids"])[0] - patcher.patched(own["token_ids"], [row.head], mean_for(own))
            )
            for own in chosen
        ]
        assert row.patched == pytest.approx(fmean(falls))
    assert task.baseline == "mean" and task.faithfulness[0].value == pytest.approx(1)


def test_feature_effects_and_faithfulness_are_those_of_stock_saes_and_hooks(gpt2):
    task = gpt2.tracer.task(ROWS, steps=2, leading=1, sizes=[], keep="L1:f3,L2:f7,L3:f1")
    patcher = Patcher(gpt2.model)
    saes = gpt2.oracle.dictionaries.saes
    chosen, held_out = halves(task, ROWS)

    def activations(layer, x):
        return saes[layer].encode(x - x.mean(-1, keepdim=True))

    totals = []
    for row in chosen:
        gradients = patcher.gradients(row["token_ids"], row["counterfactual"], logit_difference(row), 2)[1]
        own, twin = (patcher.of(row[side])[2] for side in ("token_ids", "counterfactual"))
        changes = (activations(i + 1, own[i]) - activations(i + 1, twin[i]) for i in range(3))
        totals.append(
            [(change[0] * (gradients[i] @ saes[i + 1].W_dec.T)).sum(0) for i, change in enumerate(changes)]
        )
    for row in task.features[:10]:
        values = [float(total[int(row.name[1]) - 1][int(row.name[4:])]) for total in totals]
        assert (row.effect, row.spread) == pytest.approx((fmean(values), stdev(values)))

    def with_features(names, errors):
        def runs(row):
            logits, _, twin = patcher.of(row["counterfactual"])

            def replace(layer, x):
                kept = torch.tensor([f"L{layer}:f{i}" in names for i in range(tiny.WIDTH)])
                change = activations(layer, x) - activations(layer, twin[layer - 1])
                if errors:
                    return x - (change * ~kept) @ saes[layer].W_dec
                return twin[layer - 1] + (change * kept) @ saes[layer].W_dec

            embeddings = patcher.embeddings(row["token_ids"])
            return patcher.run(embeddings)[0], patcher.run(embeddings, streams=replace)[0], logits

        return ratio(held_out, runs)

    top = [row.name for row in task.features[:30]]
    point = next(point for point in task.feature_faithfulness if point.features == 30)
    assert (point.value, point.alone) == pytest.approx((with_features(top, True), with_features(top, False)))
    assert (last := task.feature_faithfulness[-1]).features == len(task.features)
    assert last.alone == pytest.approx(with_features([row.name for row in task.features], False))
    every = [f"L{layer}:f{i}" for layer in saes for i in range(tiny.WIDTH)]
    assert task.all_features == pytest.approx(with_features(every, False))
    named = task.circuits[0]
    assert (task.kept, named.alone) == pytest.approx([with_features(named.members, e) for e in (True, False)])


@pytest.mark.parametrize("twins", [True, False])
@pytest.mark.sampled(4)
def test_no_feature_alone_is_none_of_the_behaviour(with_tokens, twins):
    task = with_tokens.tracer.task(rows(4, twins=twins), steps=1, leading=2, sizes=[])
    assert task.feature_faithfulness[0].alone == pytest.approx(0, abs=1e-9)
    assert any(node.basis == "features" for node in task.nodes)


def test_token_features_do_not_carry_the_prompts_token_past_a_layer_that_is_cut(classes):
    """With nothing kept in layer 1, the stream is the twin's from there on, whatever is kept later."""
    later = [f"L{layer}:{unit}" for layer in (2, 3) for unit in ("on*", "after*", "says*", "position")]
    task = classes.tracer.task(ROWS, estimate="gradient", leading=0, sizes=[], keep=later)
    assert task.circuits[0].alone == pytest.approx(0, abs=1e-9)


def test_the_mean_graph_of_features_has_the_mean_of_the_twin_graphs_edges(gpt2):
    given = ROWS[0:4:2]
    task = gpt2.tracer.task([{**row, "roles": {"a": 3}} for row in given], held_out=0, steps=2, leading=1)
    traced = [
        gpt2.tracer.trace(
            row["token_ids"],
            counterfactual=row["counterfactual"],
            target=row["target"],
            against=19,
            steps=2,
            max_nodes=None,
        )
        for row in given
    ]

    def placed(name):
        unit, place = name.split("@")
        return f"{unit}@{ {'a': 3, 'a+1': 4, 'last': 8}.get(place) or 9 + int(place) }"

    edges = [edge for edge in task.edges if edge.basis == "features" and edge.target != "metric"]
    weights = [{(edge.source, edge.target): edge.weight for edge in graph.edges()} for graph in traced]
    for edge in edges:
        assert edge.weight == pytest.approx(
            fmean(own.get((placed(edge.source), placed(edge.target)), 0) for own in weights)
        )
    assert len(edges) > 5


def test_a_function_and_a_set_of_tokens_are_metrics_too(gpt2):
    given = [{key: row[key] for key in ("token_ids", "counterfactual")} for row in ROWS]
    options = {"estimate": "gradient", "leading": 1, "sizes": [2]}
    by_set = gpt2.writer.task(given, target=[5, 6], against=[7, 8, 9], metric="probability", **options)
    by_function = gpt2.writer.task(
        given, target=lambda x: x.softmax(0)[5:7].sum() - x.softmax(0)[7:10].sum(), **options
    )
    assert [row.effect for row in by_function.heads] == pytest.approx([row.effect for row in by_set.heads])
    assert by_function.faithfulness[0].value == pytest.approx(by_set.faithfulness[0].value)
    assert by_function.metric.right == by_set.metric.right == sum(row.prompt > 0 for row in by_set.prompts)
    assert by_set.example.outputs[0].kind == "metric"


def test_batches_and_half_precision_weights_change_nothing(gpt2, monkeypatch):
    options = {"steps": 2, "leading": 2, "sizes": [4]}
    halved = tiny.model("gpt2").bfloat16()
    upcast, stored = (
        attribution.Tracer.load(model=model, tokenizer=tiny.tokenizer())
        for model in (tiny.model("gpt2").bfloat16().float(), halved)
    )
    batched = upcast.task(ROWS, **options)
    monkeypatch.setattr("attribution.tracing.memory._TASK_TOKENS", 1)
    singly = stored.task(ROWS, **options)
    assert [row.effect for row in singly.heads] == pytest.approx(
        [row.effect for row in batched.heads], abs=1e-4
    )
    assert singly.faithfulness[0].value == pytest.approx(batched.faithfulness[0].value, abs=1e-3)


def test_a_repeated_prompt_is_never_on_both_sides_of_the_split(gpt2):
    swapped = [row | {"target": row["against"], "against": row["target"]} for row in ROWS]
    task = gpt2.writer.task(ROWS + swapped, estimate="gradient", leading=0, sizes=[])
    assert [row.held_out for row in task.prompts[:8]] == [row.held_out for row in task.prompts[8:]]
    assert task.chosen_on == task.held_out == 8


def test_the_standard_error_of_faithfulness_is_that_of_a_ratio_of_means(gpt2):
    task = gpt2.tracer.task(ROWS, estimate="gradient", leading=0, sizes=[3])
    patcher = Patcher(gpt2.model)
    kept = []
    whole = []
    for row in halves(task, ROWS)[1]:
        measured = logit_difference(row)
        twin, z, _ = patcher.of(row["counterfactual"])
        outside = set(HEADS) - {head.head for head in task.heads[:3]}
        kept.append(float(measured(patcher.patched(row["token_ids"], outside, z)) - measured(twin)))
        whole.append(float(measured(patcher.of(row["token_ids"])[0]) - measured(twin)))
    left = np.array(kept) - fmean(kept) / fmean(whole) * np.array(whole)
    assert task.faithfulness[0].error == pytest.approx(stdev(left) / len(left) ** 0.5 / abs(fmean(whole)))


def test_rows_that_are_each_others_twins_are_never_split(gpt2):
    mirrors = [row | {"token_ids": row["counterfactual"], "counterfactual": row["token_ids"]} for row in ROWS]
    task = gpt2.tracer.task(ROWS + mirrors, estimate="gradient", leading=0, sizes=[])
    held_out = [row.held_out for row in task.prompts]
    assert held_out[:8] == held_out[8:] and sum(held_out) == 8


def test_rows_that_are_each_others_twins_count_once_in_a_standard_error(gpt2):
    """With the answers swapped too, a mirror has the same integrated effects as its row."""
    swaps = {
        "token_ids": "counterfactual",
        "counterfactual": "token_ids",
        "target": "against",
        "against": "target",
    }
    mirrors = [{swaps[name]: value for name, value in row.items()} for row in ROWS]
    once, twice = (
        gpt2.writer.task(given, steps=2, leading=0, held_out=0, edges=True, refine=False)
        for given in (ROWS, ROWS + mirrors)
    )
    for rows_of in (lambda task: task.heads, lambda task: task.mlps, lambda task: task.circuit(20)):
        for one, other in zip(rows_of(once), rows_of(twice), strict=True):
            assert (other.effect, other.standard_error) == pytest.approx(
                (one.effect, one.standard_error), rel=1e-4
            )


def test_the_error_of_faithfulness_is_that_of_the_pairs_and_one_pair_has_none(gpt2):
    """A token of weight 0 makes a copy another row, with the very same values."""
    copies = [
        row | {"weights": {row["target"]: 1, 19: -1, 3: 0}, "target": None, "against": None} for row in ROWS
    ]
    quick = {"estimate": "gradient", "leading": 0, "sizes": [3]}
    (once,), (twice,) = (gpt2.writer.task(given, **quick).faithfulness for given in (ROWS, ROWS + copies))
    assert (twice.value, twice.error) == pytest.approx((once.value, once.error))
    assert gpt2.writer.task([ROWS[0], copies[0]], held_out=0, **quick).heads[0].standard_error is None


def test_attention_is_a_mean_over_the_prompts_that_have_both_places(gpt2):
    given = [row | {"roles": {"rare" if i < 2 else "usual": 3}} for i, row in enumerate(ROWS)]
    together, alone = (
        gpt2.tracer.task(some, estimate="gradient", leading=12, held_out=0) for some in (given, given[:2])
    )
    first, second = (
        {(own.head, own.query): look for own in task.accounts for look in own.looks if look.key == "rare"}
        for task in (together, alone)
    )
    assert (shared := [place for place in first if place in second and first[place].prompts == 2])
    assert [first[p].attention for p in shared] == pytest.approx([second[p].attention for p in shared])


def test_a_row_whose_twin_has_no_finite_metric_is_passed_over(gpt2):
    patcher = Patcher(gpt2.model)
    own, twin = (float(patcher.of(ROWS[0][side])[0][5]) for side in ("token_ids", "counterfactual"))
    odd = ROWS[0] | {
        "target": lambda logits: ((logits[5] - (own + twin) / 2) * (own - twin)).log(),
        "against": None,
    }
    task = gpt2.tracer.task([odd, *ROWS[1:]], estimate="gradient", leading=0, sizes=[2])
    assert list(task.skipped) == [1] and np.isfinite(task.metric.twin)


def test_another_function_is_another_task_and_the_first_is_kept(gpt2, tmp_path):
    given = [{name: row[name] for name in ("token_ids", "counterfactual")} for row in ROWS]
    quick = {"estimate": "gradient", "leading": 0, "sizes": [2]}
    first = gpt2.tracer.task(given, tmp_path / "t.h5", target=lambda x: x[5] - x[9], **quick)
    with pytest.warns(UserWarning, match="other prompts or settings"):
        second = gpt2.tracer.task(
            given, tmp_path / "t.h5", target=lambda x: (x[5] - x[9]).clamp(-2, 2), **quick
        )
    assert second.metric.prompt != first.metric.prompt
    assert graphs.load_task(tmp_path / "t.kept-1.h5").metric == first.metric
