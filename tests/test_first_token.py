"""The model gets the user's prompt, and a first token that is not BOS is a component like any other."""

import json
from functools import cache

import patching
import pytest
import tiny
import torch
from oracle import stock_model

import attribution
import graphs
from attribution import Edit, Tracer

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt", "ignore:the dictionaries were trained")

TOKENIZER = tiny.tokenizer(adds_bos=False)
IDS = TOKENIZER(tiny.PROMPT)["input_ids"]
TWIN = [IDS[2], *IDS[1:]]
CHAT = [{"role": "user", "content": "the cat"}]
CLOSE = {"rel": 1e-4, "abs": 1e-4}


@cache
def tracer_of(model, dictionaries=None, token_features=False):
    return Tracer.load(
        dictionaries, model=model, tokenizer=TOKENIZER, dtype="float64", token_features=token_features
    )


def logit(model, ids, token=5):
    model.config.final_logit_softcapping = None
    logits = model(torch.tensor([ids])).logits[0, -1]
    return logits[token] - logits.mean()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_ids_chats_and_text_predict_as_transformers_does_on_the_tokenizers_own_encoding(family, adds_bos):
    tokenizer = tiny.tokenizer(adds_bos)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.removeprefix("" if adds_bos else "<s>")
    tracer = Tracer.load(model=family.model, tokenizer=tokenizer, dtype="float64")
    theirs = stock_model(family.model, "eager")
    has_separator = family.family.startswith(("gpt2", "neox")) and not adds_bos
    templated = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    text = [0] * has_separator + tokenizer(tiny.PROMPT)["input_ids"]
    assert (text[0] == 0, templated[0] == 0) == (adds_bos or has_separator, adds_bos)
    for prompt, ids in ((IDS, IDS), ([0, *IDS], [0, *IDS]), (CHAT, templated), (tiny.PROMPT, text)):
        graph = tracer.trace(prompt, max_nodes=15)
        assert graph.token_ids == ids
        expected = theirs(torch.tensor([ids])).logits[0, -1].softmax(-1)
        for prediction in graph.predictions:
            assert prediction.probability == pytest.approx(float(expected[prediction.token_id]), rel=1e-4)


@pytest.mark.parametrize(("flag", "start"), [("--bos", [0]), ("--no-bos", [])])
def test_bos_and_no_bos_override_every_kind_of_prompt(gpt2, flag, start, qktrace, tmp_path):
    tracer = Tracer.load(model=gpt2.model, bos=bool(start))
    for prompt in (tiny.PROMPT, IDS, [0, *IDS]):
        assert tracer.run(prompt).token_ids == start + IDS
    assert (tracer.run(CHAT).token_ids[0] == 0) == bool(start)
    qktrace(f"trace '{tiny.PROMPT}' --model model {flag} --out first.h5")
    saved = graphs.load(tmp_path / "first.h5")
    assert saved.token_ids == start + IDS == Tracer.for_graph(saved).run(saved).token_ids


def test_the_first_token_is_in_the_graph_with_its_true_effect(family):
    tracer = tracer_of(family.model)
    graph = tracer.trace(IDS, target=5, max_nodes=400)
    theirs = stock_model(family.model, "eager")
    scale = torch.ones(len(IDS), 1, dtype=torch.float64, requires_grad=True)
    theirs.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output * scale)
    (expected,) = torch.autograd.grad(logit(theirs, IDS), scale)
    expanded = tracer.expand(graph, "L0:h1k0@0", top=2)
    assert expanded.node("L0:token@0").effect == pytest.approx(float(expected[0]), **CLOSE)
    assert any(node.name.split("@")[0].endswith("k0") for node in graph.nodes())
    assert tracer.verify(expanded, ablations=10).passed


def test_a_twin_may_change_the_first_token(each):
    tracer = tracer_of(each.model, each.dictionaries, each.token_features == "fitted")
    graph = tracer.trace(IDS, target=5, counterfactual=TWIN, steps=40, max_nodes=None)
    theirs = stock_model(each.model, "eager")
    change = float(logit(theirs, IDS) - logit(theirs, TWIN))
    assert graph.provenance.explained[0] - graph.provenance.explained[1] == pytest.approx(change, **CLOSE)
    assert graph.node("L0:token@0").effect == pytest.approx(change, rel=0.05, abs=0.02)
    assert graph.edges(source="L0:token@0") and tracer.verify(graph, ablations=5).passed


def test_sublayers_dictionaries_leave_the_first_token_to_their_errors(transcoded):
    tracer = tracer_of(transcoded.model, transcoded.folder)
    graph = tracer.trace(IDS, target=5, max_nodes=1500)
    at_first = {node.kind for node in graph.nodes() if node.position == 0}
    assert "token" in at_first and any("error" in kind for kind in at_first)
    assert tracer.verify(graph, ablations=10).passed
    assert tracer.verify(tracer.trace(IDS, target=5, counterfactual=TWIN, max_nodes=200), ablations=0).passed


def test_a_head_is_explained_as_reading_the_first_token_and_steering_bears_that_out(gpt2, tmp_path):
    tracer = tracer_of(gpt2.model)
    tracer.trace(IDS, target=5, counterfactual=TWIN).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    assert 0 in [head.key for head in graph.explain().heads]

    terms = tracer.qk(graph, "1.2", -1, 0, of="prompt")
    (marginal,) = (term.value for term in terms.terms(marginal="key") if term.key.name == "L0:token@0")
    sweep = tracer.steer(graph, "L0:token@0", side="key", heads="1.2", query=7, key=0, scales=[0], controls=1)
    (moved,) = (change for change in sweep.runs[0].attention if (change.query, change.key) == (7, 0))
    assert moved.score_after == pytest.approx(terms.score - marginal)

    swapped = tracer.steer(graph, Edit("L0:token@0", "twin"), side="residual", scales=[0], controls=0)
    assert swapped.runs[0].logit == pytest.approx(float(logit(stock_model(gpt2.model, "eager"), TWIN)))


def test_a_twin_cannot_trade_bos_for_a_real_token(gpt2):
    with pytest.raises(ValueError, match="start both with the same one"):
        tracer_of(gpt2.model).trace(IDS, counterfactual=[0, *IDS[1:]])


@pytest.mark.parametrize("basis", ["writes", "sae", "tokens", "mtc"])
def test_a_prompt_of_one_token_is_traced(gpt2, transcoded_sets, basis):
    folder = {"sae": gpt2.dictionaries, "mtc": transcoded_sets("gpt2", "mtc").folder}.get(basis)
    tracer = tracer_of(gpt2.model, folder, basis == "tokens")
    graph = tracer.trace(IDS[:1], target=5)
    assert graph.node("L0:token@0").effect and graph.explain().heads == []
    assert tracer.verify(graph, ablations=5).passed


@pytest.mark.parametrize("kind", ["sae", "mtc"])
def test_a_task_follows_a_change_of_the_first_token(gpt2, transcoded_sets, kind):
    rows = [
        row | {"counterfactual": [row["token_ids"][0] + 1, *row["token_ids"][1:]]} for row in patching.rows(6)
    ]
    folder = gpt2.dictionaries if kind == "sae" else transcoded_sets("gpt2", kind).folder
    task = tracer_of(gpt2.model, folder).task(rows, steps=30, sizes=[0, 12])
    theirs = stock_model(gpt2.model, "eager")
    for row, result in zip(rows, task.prompts, strict=True):
        logits = theirs(torch.tensor([row["token_ids"], row["counterfactual"]])).logits[:, -1]
        assert [result.prompt, result.twin] == pytest.approx(
            patching.logit_difference(row)(logits.T).tolist()
        )
    assert task.embedding_effect == pytest.approx(task.change, rel=0.05)
    assert "changed" in [account.key for account in task.accounts]
    assert [point.value for point in task.faithfulness] == pytest.approx([0, 1])
    assert task.feature_faithfulness[0].alone == pytest.approx(0, abs=1e-6)
    assert abs(task.feature_faithfulness[-1].alone) > 1e-3


def test_a_tasks_mean_keeps_position_0_apart_from_the_same_place_in_longer_prompts(gpt2):
    rows = patching.rows(4, twins=False)
    task = tracer_of(gpt2.model).task(rows, held_out=0, leading=1, estimate="gradient")
    patcher = patching.Patcher(gpt2.model)
    embed = patcher.model.get_input_embeddings()
    z = [torch.stack(patcher.run(embed(torch.tensor([row["token_ids"]])))[1])[:, 0] for row in rows]
    falls = []
    for row, own in zip(rows, z, strict=True):
        n = own.shape[1]
        sharing = [[other[:, p - n] for other in z if other.shape[1] > n - p] for p in range(1, n)]
        mean = torch.stack([sum(parts) / len(parts) for parts in [[other[:, 0] for other in z], *sharing]], 1)
        chosen = torch.tensor([head == task.accounts[0].head for head in patching.HEADS]).view(
            -1, tiny.N_HEADS, 1
        )
        x = embed(torch.tensor([row["token_ids"]]))
        patched, *_ = patcher.run(x, lambda layer, now, m=mean, c=chosen: m[layer].where(c[layer], now))
        falls.append(patching.logit_difference(row)(patcher.run(x)[0] - patched))
    assert task.accounts[0].patched == pytest.approx(float(sum(falls)) / len(rows))


@pytest.mark.parametrize("with_dictionaries", [False, True])
def test_resting_on_a_first_token_that_is_as_good_as_bos_is_no_look(gpt2, with_dictionaries):
    model = stock_model(gpt2.model, "eager")
    model.transformer.wte.weight.data[IDS[0]] = model.transformer.wte.weight.data[0]
    folder = gpt2.dictionaries if with_dictionaries else None
    tracer = Tracer.load(folder, model=model, tokenizer=TOKENIZER, allow_other_weights=True)
    graph = tracer.trace(IDS, target=5)
    assert all(abs(look.effect) < 1e-6 for look in graph.heads(top=None) if look.key == 0)
    assert all(row.importance < 1e-6 for row in graph.loadings() if row.key == 0 and row.head[0] != "0")


def test_dictionaries_start_their_corpus_as_prompts_start_and_record_it(setups, cached, tmp_path):
    llama = setups("llama")
    (text := tmp_path / "text.txt").write_text(" ".join(str(i * i) for i in range(600)))
    for name, options in {"sampled": {}, "text": {"text": text}, "forced": {"bos": True}}.items():
        cached.clear()
        attribution.train(llama.model, tmp_path / name, tokenizer=TOKENIZER, **tiny.TRAINING, **options)
        recorded = json.loads((tmp_path / name / "manifest.json").read_text())["corpus"]["starts_with_bos"]
        starts = torch.cat([batch.sequences[:, 0] for batch, _ in cached])
        assert recorded == bool((starts == 0).all()) == (name == "forced")
        for_sae_lens = json.loads((tmp_path / name / "layer_1" / "cfg.json").read_text())["metadata"]
        assert for_sae_lens["prepend_bos"] == recorded

    def warnings_of(name):
        return tracer_of(llama.model, tmp_path / name).trace(tiny.PROMPT, max_nodes=15).provenance.warnings

    assert any("--bos" in warning for warning in warnings_of("forced"))
    assert not any("--bos" in warning for warning in warnings_of("sampled"))
