"""`why`: its numbers against plain hooks, its report, and its place in a graph's file."""

import json
import re
from dataclasses import asdict, replace
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
from click.testing import CliRunner
from comparing import assert_identical
from oracle import stock_model
from patching import HEADS, Patcher

import graphs
from attribution import AttentionScore, Direction, Tracer
from attribution.analysis.why.rules import Trials
from attribution.cli import main
from attribution.interventions.variants import Variants
from graphs.schema.tokens import quote
from graphs.schema.why import Check, Rule

TWIN = "the dog saw a dog and the cat"
LONG = [0, *torch.randint(1, 250, (44,), generator=torch.Generator().manual_seed(1)).tolist()]


def log_odds(logits, token):
    probability = logits.detach().softmax(-1)[token]
    return float((probability / (1 - probability)).log())


def attention_on(model, token_ids, look):
    patterns = model(torch.tensor([token_ids]), output_attentions=True).attentions
    layer, head = look.triple.head
    return float(patterns[layer][0, head, look.query, look.key].detach())


@pytest.fixture(scope="module")
def found(setups):
    return setups("gpt2").writer.why(tiny.PROMPT)


def test_patched_effects_and_attention_are_those_of_plain_hooks(family):
    found = family.writer.why(tiny.PROMPT, top=4)
    patcher = Patcher(family.model)
    patcher.model.config.final_logit_softcapping = getattr(
        tiny.CONFIGS[family.family](), "final_logit_softcapping", None
    )
    ids, token = found.token_ids[1:], found.prediction.token_id
    value = log_odds(patcher.of(ids)[0], token)
    twins = [patcher.of(twin.token_ids[1:]) for twin in found.twins]

    def fall(heads):
        return value - fmean(log_odds(patcher.patched(ids, heads, z), token) for _, z, _ in twins)

    assert token == int(patcher.of(ids)[0].argmax()) and found.value == pytest.approx(value, abs=1e-4)
    assert [twin.value for twin in found.twins] == pytest.approx(
        [log_odds(t[0], token) for t in twins], abs=1e-4
    )
    falls = {head: fall([head]) for head in HEADS}
    best = [head for head in sorted(HEADS, key=lambda head: -falls[head])[:4] if falls[head] > 0]
    assert [head.head for head in found.heads] == best and found.gap > 0
    assert [head.patched for head in found.heads] == pytest.approx([falls[head] for head in best], abs=1e-4)
    assert (found.together, found.all_heads) == pytest.approx((fall(best), fall(HEADS)), abs=1e-4)
    for look in (look for head in found.heads for look in (head, *head.fed_by)):
        assert look.attention == pytest.approx(attention_on(patcher.model, found.token_ids, look), abs=1e-5)


def test_every_changed_run_gives_the_models_attention(setups, monkeypatch):
    """Runs share prefixes and batches, here with a sliding window and a soft cap."""
    setup, seen, outcomes = setups("gemma2"), [], Variants.outcomes

    def recording(self, variants, looks=()):
        result = outcomes(self, variants, looks)
        seen.extend(
            (changes, looks, row) for changes, row in zip(variants, result.attention.tolist(), strict=True)
        )
        return result

    monkeypatch.setattr(Variants, "outcomes", recording)
    found = setup.writer.why(LONG[:20])
    model = stock_model(setup.model, "eager")
    of_rules = [entry for entry in seen if entry[1]]
    assert len(of_rules) > 30
    for changes, looks, row in of_rules[::3]:
        ids = [changes.get(position, token) for position, token in enumerate(found.token_ids)]
        patterns = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions).detach()
        assert row == pytest.approx([float(patterns[*head, q, k]) for head, q, k in looks], abs=1e-5)


def test_a_users_twin_and_target_are_used_and_the_estimate_is_the_gradients(gpt2):
    found = gpt2.writer.why(tiny.PROMPT, target=5, against=19, counterfactual=TWIN, top=3)
    patcher, ids, twin = Patcher(gpt2.model), tiny.encode(tiny.PROMPT), tiny.encode(TWIN)
    estimates = (
        patcher.head_effects(ids, twin, lambda logits: logits[5] - logits[19], steps=0).sum(1).detach()
    )
    assert [twin.token_ids for twin in found.twins] == [[0, *twin]] and found.twins[0].changes == {2: " dog"}
    assert len(found.heads) == 3 and all(head.patched * found.gap > 0 for head in found.heads)
    for head in found.heads:
        assert head.effect == pytest.approx(float(estimates[head.triple.head]), abs=1e-6)


@pytest.mark.parametrize("name", ["gpt2", "neox", "olmo2"])
def test_a_last_layer_head_acts_directly_or_through_the_last_mlp(setups, name):
    heads = setups(name).writer.why(tiny.PROMPT, top=12).heads
    last = [head for head in heads if head.triple.head.layer == tiny.N_LAYERS - 1]
    assert last
    for head in last:
        assert head.direct + head.through_mlps == pytest.approx(head.effect)
        assert (head.through_mlps == 0) == (name == "neox")  # whose MLP stands beside its heads


def test_reasons_are_terms_that_qk_gives(gpt2):
    for tracer in (gpt2.writer, gpt2.tracer):
        run = tracer.run(tiny.PROMPT)
        heads = [head for head in tracer.why(tiny.PROMPT).heads if head.reasons]
        assert heads
        for head in heads:
            matrix = run.qk(head.head, head.query, head.key, versus="rest", basis=head.basis)
            terms = {(term.query.name, term.key.name): term for term in matrix.terms()}
            for reason in head.reasons:
                term = terms[reason.query, reason.key]
                assert (reason.value, reason.attention_without) == pytest.approx(
                    (term.value, term.attention_without)
                )
            total = sum(reason.value for reason in head.reasons)
            assert head.lead == pytest.approx(matrix.gap) and len(head.reasons) <= 3
            assert head.held == pytest.approx(total / (total + abs(head.lead - total)))


def test_each_kind_of_rule_is_told_from_what_substitutes_leave():
    like = {
        1: [0.1, 0.3],
        2: [0.9, 1.4],
        3: [0.3, 0.2],
        4: [0.4, 0.3],
        5: [1.0, 0.9],
        6: [0.9, 0.9],
        7: [0.2],
        8: [0.1],
    }
    like |= {9: [0.9], 10: [0.2]}  # a like token still matches the second of these
    unlike = {position: [0.1, 0.0] for position in like} | {5: [0.8, 1.1], 6: [0.1, 0.8]}
    tables = like, unlike, {(3, 4): [0.9, 1.1], (7, 8): [0.2, 0.1]}, {(7, 8): [0.1], (9, 10): [0.9]}
    trials = Trials(*({key: np.array(kept)[:, None] for key, kept in table.items()} for table in tables))
    assert [(rule.kind, rule.positions) for rule in trials.rules(0)] == [
        ("exact", [1]),
        ("like", [2]),
        ("match", [3, 4]),
        ("exact", [7]),
        ("exact", [8]),
        ("match", [9, 10]),
    ]
    assert [position for position, matters in trials.needed(0).items() if not matters] == [5]


def test_a_check_uses_no_substitute_that_found_the_rules(gpt2, monkeypatch):
    finding, checking = set(), set()
    outcomes, attention = Variants.outcomes, Variants.attention

    def of_rules(self, variants, looks=()):
        finding.update(
            change for changes in variants if looks and len(changes) == 1 for change in changes.items()
        )
        return outcomes(self, variants, looks)

    def of_check(self, variants, look):
        checking.update(frozenset(changes.items()) for changes in variants)
        return attention(self, variants, look)

    monkeypatch.setattr(Variants, "outcomes", of_rules)
    monkeypatch.setattr(Variants, "attention", of_check)
    found = gpt2.writer.why(LONG[:9])
    assert len(checking) > 8 and finding.isdisjoint(change for changes in checking for change in changes)
    listed = {(s.position, token) for s in found.substitutions for token in (*s.like, *s.unlike)}
    assert listed == finding.union(*checking)


def test_a_chats_template_never_changes(gpt2):
    chat = [{"role": "user", "content": "the cat saw"}, {"role": "assistant", "content": "a dog"}]
    found = gpt2.writer.why(chat)
    changed = {tried.position for tried in found.substitutions} | {*found.untried}
    assert "".join(found.tokens[position] for position in sorted(changed)) == "the cat sawa dog"
    assert found.twins and all(twin.changes.keys() <= changed for twin in found.twins)


@pytest.mark.parametrize("prompt", ["the", [40], [0, 40], "猫が犬を見た"])
def test_one_token_and_other_scripts_get_a_report(setups, prompt):
    found = Tracer.load(model=setups("llama").model).why(prompt)
    assert found.twins and 0 <= found.covered <= 1 and len(str(found).splitlines()) <= 35
    assert not isinstance(prompt, str) or prompt in str(found).splitlines()[1]


def test_a_long_prompt_keeps_to_its_budget_of_runs_and_says_what_it_left(gpt2, monkeypatch):
    costs, through = [], Variants._through

    def counting(self, *given, **named):
        return through(replace(self, on_run=costs.append), *given, **named)

    monkeypatch.setattr(Variants, "_through", counting)
    found = gpt2.writer.why(LONG)
    assert 40 * len(LONG) < sum(costs) < 120 * len(LONG)
    assert found.untried and f"left {len(found.untried)} of 44 tokens untried" in str(found)
    assert not {p for head in found.heads for rule in head.rules for p in rule.positions} & {*found.untried}


def test_a_small_memory_budget_changes_no_number_and_one_too_small_is_refused(gpt2, found):
    def within(memory_gb):
        return Tracer.load(model=gpt2.model, dtype="float64", memory_gb=memory_gb).why(tiny.PROMPT)

    assert str(within(0.00055)) == str(found)
    with pytest.raises(ValueError, match="would need about"):
        within(0.0001)


@pytest.mark.parametrize(
    "asked",
    [
        {"target": AttentionScore("2.1", 6, 3)},
        {"target": "L1:n7@5"},
        {"target": Direction(np.arange(tiny.D_MODEL), 2), "position": 4},
        {"target": {5: 1, 6: -1}},
        {"target": [5, 6], "metric": "probability"},
        {"target": lambda logits: logits[5]},
        {"position": 3},
    ],
)
def test_any_target_of_a_trace_can_be_asked_about(gpt2, asked):
    graph = gpt2.writer.trace(tiny.PROMPT, **asked, max_nodes=30)
    found = gpt2.writer.why(tiny.PROMPT, **asked)
    assert found == gpt2.writer.why(graph) == gpt2.writer.with_why(graph, found).why
    assert found.heads and max(p for twin in found.twins for p in twin.changes) <= graph.outputs[0].position
    if isinstance(asked.get("target"), AttentionScore):
        assert (found.heads[0].head, found.heads[0].key) == ("2.1", 3) and found.heads[1].head[0] != "2"


def test_the_report_fits_a_screen_and_says_when_a_story_fails(found):
    rules = [Rule("exact", [3], 0.1)]
    first = replace(
        next(head for head in found.heads if head.reasons), query=8, key=2, attention=0.8, rules=rules
    )
    feeder = next(feeder for head in found.heads for feeder in head.fed_by)
    full = [replace(first, head=f"2.{i}", fed_by=[feeder], check=Check(0.8, 0.1, 4, [1])) for i in range(6)]
    lines = str(replace(found, heads=full, opposing={"1.1": -1.0}, untried=[1])).splitlines()
    assert len(lines) <= 35 and sum(line.startswith("  because") for line in lines) == 6
    assert lines[0].startswith(quote(found.prediction.token))

    def says(head, **changes):
        return str(replace(found, heads=[head], **changes))

    assert "holds:" in says(full[0]) and "barely move" in says(first, gap=0.1) and "-> 2" in says(full[0])
    assert "needs more" in says(replace(first, check=Check(0.1, 0.0, 4, [1])))
    assert "needs less" in says(replace(first, check=Check(0.8, 0.7, 4, [1])))
    assert "it cannot be" in says(replace(first, check=Check(0.8, 0.1, 1, [])))
    assert "does not need 3" in says(replace(first, reasons=[replace(first.reasons[0], refuted=[3])]))
    assert "no token matters" in says(replace(first, rules=[], partly=[]))
    assert "no token matters on" not in says(replace(first, rules=[], partly=[4]))
    assert "-> 2" not in says(replace(first, attention=0.01)) and "0.01" not in says(
        replace(first, attention=0.01)
    )
    assert "They do little" in says(first, all_heads=0.1 * found.gap, together=0.0, covered=0.0)
    assert not re.search(r"\d{3}%", says(first, together=3 * found.gap, covered=1.0))


def test_the_command_prints_what_python_returns_and_explain_prints_it_again(qktrace, gpt2, tmp_path):
    found = Tracer.load(model="model").why(tiny.PROMPT)
    asked = f"why '{tiny.PROMPT}' --model model"
    assert qktrace(asked) == f"{found}\n"
    document = qktrace(f"{asked} --json")
    assert document == json.loads(json.dumps(asdict(found)))
    assert {"token_ids", "prediction", "twins", "covered"} < document.keys()
    saved = qktrace(f"{asked} --out w.h5")
    qktrace(f"trace '{tiny.PROMPT}' --model model --out plain.h5")
    before = (tmp_path / "plain.h5").read_bytes()
    assert qktrace("explain plain.h5") == saved.replace("w.h5", "plain.h5")
    assert (tmp_path / "plain.h5").read_bytes() == before and "not tested" in qktrace(
        "explain plain.h5 --stored-only"
    )
    qktrace("explain plain.h5 --out plain.h5")
    assert graphs.load("plain.h5").why == found

    (tmp_path / "model").unlink()
    assert qktrace("explain w.h5") == saved and "How far to trust" in qktrace("explain w.h5 --details")
    again = qktrace("explain w.h5 --json")
    assert {"scores", "warnings", "mlps"} < again.keys() and again["twins"] == document["twins"]
    for ours, theirs in zip(again["heads"], document["heads"], strict=True):
        assert ours["reasons"]["attention"] == pytest.approx(theirs["attention"], abs=1e-5)
        assert (ours["head"], ours["patched"], ours["rules"]) == (
            theirs["head"],
            theirs["patched"],
            theirs["rules"],
        )
    head = next(head for head in found.heads if head.reasons)
    where = f"--head {head.head} --query {head.query} --key {head.key}"
    terms = qktrace(f"qk w.h5 {where} --versus rest --basis sources --json")
    assert terms["gap"] == pytest.approx(head.lead, abs=1e-4)


@pytest.mark.filterwarnings("always:the tests could not be run")
def test_explain_still_reads_a_graph_whose_model_is_gone(qktrace, gpt2):
    tracer = Tracer.load(model=tiny.model("gpt2"), tokenizer=tiny.tokenizer())
    tracer.trace(tiny.PROMPT, max_nodes=40).save("alone.h5")
    result = CliRunner().invoke(main, ["explain", "alone.h5"])
    assert result.stdout == qktrace("explain alone.h5 --stored-only") and "could not be run" in result.stderr
    assert "model object" in qktrace("explain alone.h5 --out alone.h5", code=2)


def test_tests_are_kept_with_their_terms_beside_other_work(gpt2, tmp_path):
    tracer, path = gpt2.tracer, tmp_path / "g.h5"
    tracer.trace(tiny.PROMPT, counterfactual=TWIN, max_nodes=60).save(path)
    loaded = graphs.load(path)
    tested = tracer.with_why(loaded, tracer.why(loaded))
    assert set(loaded.stored_qk()) <= set(tested.stored_qk())
    tested.save(tmp_path / "copy.h5")
    assert_identical(graphs.load(tmp_path / "copy.h5"), tested)
    assert tracer.verify(tested, ablations=0).passed

    graphs.load(path).prune(20).save(path)
    tested.save(path)
    assert graphs.load(path).why == tested.why and len(graphs.load(path).nodes()) <= 20
    tracer.trace(tiny.PROMPT, counterfactual=TWIN, max_nodes=60).save(path)
    again = graphs.load(path)
    assert [story.head for story in again.explain().heads if story.reasons] == [
        h.head for h in tested.why.heads
    ]
    first = again.why.heads[0]
    assert again.qk(first.head, first.query, first.key, basis="sources").change is not None
    assert sorted(file.name for file in tmp_path.glob("*.h5")) == ["copy.h5", "g.h5"]


def test_bad_questions_are_refused(gpt2, found, qktrace):
    for wrong, message in [
        (lambda: gpt2.writer.with_why(gpt2.write_graph, found), "another prompt, target or twin"),
        (lambda: gpt2.writer.why(gpt2.write_graph, target=3), "leave out target"),
        (lambda: gpt2.writer.why(tiny.PROMPT, top=1.5), "whole number"),
        (lambda: gpt2.writer.why(tiny.PROMPT, counterfactual="the cat"), "positions do not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong()
    assert "give one of a PROMPT" in qktrace("why --model model", code=2)
    assert "left as it is" in qktrace("why the --model model --out model/config.json", code=2)


def test_a_plain_graph_ranks_heads_by_the_log_odds_against_their_own_mean(gpt2):
    patcher, ids = Patcher(gpt2.model), tiny.encode(tiny.PROMPT)
    logits, z, _ = patcher.run(patcher.embeddings(ids).requires_grad_())
    probability = logits.softmax(-1).max()
    gradients = torch.stack(torch.autograd.grad((probability / (1 - probability)).log(), z))[:, 0, -1]
    z = torch.cat(z).detach()
    expected = (gradients * (z[:, -1] - z.mean(1))).sum(-1)
    heads = gpt2.writer.trace(tiny.PROMPT, max_nodes=40).explain(8).heads
    estimates = [head.estimate for head in heads]
    assert len(heads) == 8 and estimates == sorted(estimates, reverse=True)
    assert estimates == pytest.approx([float(expected[*map(int, head.head.split("."))]) for head in heads])
