"""Training transcoders, attention SAEs and multi-token transcoders, and using them from the command line."""

import json

import pytest
import tiny
import torch
from browsing import needs_chromium
from sae_lens import SAE
from sae_lens.saes.sae import SAEMetadata, TrainStepInput
from safetensors.torch import load_file
from transcoder_oracle import TranscoderOracle
from transformers import AutoModelForCausalLM

import attribution
import graphs
from attribution.models.families.attention_only import AttentionOnlyConfig
from dictionaries.architectures.transcoder import TrainingTranscoder, TranscoderTrainingConfig

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt")


@pytest.mark.parametrize("n_heads", [0, 3])
def test_the_sparse_step_has_the_loss_and_gradients_of_the_dense_definition(n_heads):
    torch.manual_seed(0)
    sizes = {"d_in": 8, "d_out": 8, "d_sae": 20, "k": 3, "n_heads": n_heads}
    sae = TrainingTranscoder(TranscoderTrainingConfig(**sizes, metadata=SAEMetadata(context_size=6)))
    for weight in sae.parameters():
        weight.data.normal_()
    x, target = torch.randn(2, 4, 5, 8)
    pattern = torch.rand(4, 5, n_heads, 6)
    rows = torch.cat([x, target, pattern.flatten(2)], dim=2).flatten(0, 1)
    loss = sae.training_forward_pass(TrainStepInput(rows, {}, None, 0, False)).loss
    pre = x @ sae.W_enc + sae.b_enc
    activations = pre.relu() * (pre >= pre.topk(3).values[..., -1:])
    if n_heads:
        activations = torch.einsum("fh,bqhk,bkf->bqf", sae.head_mix, pattern[..., 1:], activations)
    expected = (activations @ sae.W_dec + sae.b_dec - target).square().sum(-1).mean()
    found, wanted = (torch.autograd.grad(own, list(sae.parameters())) for own in (loss, expected))
    torch.testing.assert_close((loss, found), (expected, wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "mtc"), ("gemma3", "sae")])
def test_the_manifests_quality_and_the_spliced_loss_are_the_plain_definitions(transcoded_sets, name, kind):
    transcoded = transcoded_sets(name, kind)
    text = load_file(transcoded.folder / "text.safetensors")
    key = 1, "attention"
    outputs = []
    errors = []
    losses = []
    for ids, unseen in zip(text["held_out"].tolist(), text["unseen"], strict=True):
        oracle = TranscoderOracle(
            transcoded.model, ids, [own for own in transcoded.plains if (own.block, own.kind) == key]
        )
        error = torch.stack([oracle.transcoded[f"L1:attn_error@{p}"] for p in range(1, len(ids))])
        outputs.append(oracle.centre(oracle.places(*key, oracle.stream_into(*key))["write"])[1:][unseen])
        errors.append(error[unseen])
        logits = oracle.run(written={1: torch.nn.functional.pad(-error, (0, 0, 1, 0))}).uncapped
        loss = torch.nn.functional.cross_entropy(logits[1:-1], torch.tensor(ids[2:]), reduction="none")
        losses.append(loss[unseen[:-1]])
    explained = 1 - torch.cat(errors).square().sum(1).mean() / torch.cat(outputs).var(0, correction=0).sum()
    for rows in (
        transcoded.tracer.dictionaries.manifest.quality,
        evaluated := transcoded.tracer.evaluate().layers,
    ):
        assert (rows[2].layer, rows[2].sublayer) == key
        assert rows[2].variance_explained == pytest.approx(float(explained), abs=1e-3)
    assert evaluated[2].loss == pytest.approx(float(torch.cat(losses).mean()), abs=1e-4)


def test_an_attention_sae_opens_in_stock_sae_lens(transcoded_sets):
    sae = SAE.load_from_disk(transcoded_sets("gpt2", "sae").folder / "attention_1")
    assert (sae.cfg.architecture(), sae.cfg.metadata.hook_name) == ("topk", "blocks.1.hook_attn_out")


SOURCE, DESTINATION, PREDICTED = " cat", " saw", " dog"


@torch.no_grad()
def skip_trigram_model(tokenizer):
    """Head 0.2 alone looks from " saw" to " cat" and predicts " dog". The other heads are random."""
    torch.manual_seed(0)
    config = AttentionOnlyConfig(len(tokenizer), 32, 1, 4, 8, rotary_dim=0, max_position_embeddings=32)
    model = AutoModelForCausalLM.from_config(config).eval()
    attention = model.blocks[0].attention
    for linear in (attention.query, attention.key, attention.value, attention.output):
        linear.weight.normal_(std=0.12)
    embeddings = model.embed_tokens.weight.normal_()
    embeddings[:, :4] = 0
    embeddings[:, 4:] -= embeddings[:, 4:].mean(1, keepdim=True)
    source, destination, predicted = (tiny.encode(text)[0] for text in (SOURCE, DESTINATION, PREDICTED))
    for axis, token in enumerate((source, destination, tokenizer.bos_token_id)):
        embeddings[token] = 6 * torch.eye(32)[axis]
    head = slice(16, 24)
    for linear in (attention.query, attention.key, attention.value):
        linear.weight[head] = 0
    attention.query.weight[16, 1] = attention.key.weight[16, 0] = 2
    model.blocks[0].norm.bias[3] = attention.query.weight[17, 3] = 1  # every other query rests on the sink
    attention.key.weight[17, 2] = 3
    attention.value.weight[16, 0] = 1
    attention.output.weight[:, head] = 0
    attention.output.weight[3, 16] = 2
    model.lm_head.weight[predicted, 3] = 1
    return model


def test_a_multi_token_transcoder_finds_a_planted_skip_trigram_and_its_head(tmp_path):
    tokenizer = tiny.tokenizer()
    words = [SOURCE, DESTINATION, " a", " and", " the", *"bcefijklmpqr"]
    drawn = torch.randint(len(words), (90_000,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "text.txt").write_text("".join(words[i] for i in drawn))
    loading = {"model": skip_trigram_model(tokenizer), "tokenizer": tokenizer}
    settings = {
        "kind": "transcoder",
        "attention": "mtc",
        "width": 96,
        "k": 4,
        "context": 16,
        "tokens": 80_000,
    }
    attribution.train(
        out=tmp_path / "dicts", text=tmp_path / "text.txt", precision="float32", **loading, **settings
    )
    tracer = attribution.Tracer.load(tmp_path / "dicts", **loading)
    graph = tracer.trace(f" a{SOURCE} and the{DESTINATION}", target=PREDICTED, max_nodes=None)
    node = max(
        (node for node in graph.nodes() if node.kind.startswith("attn")), key=lambda node: node.frozen_effect
    )
    assert (node.kind, node.position) == ("attn_feature", 5)
    feature = graph.feature(node.name)
    found = feature.fires_on[0].token, feature.arrives_at[0].token, feature.promotes[0].token
    assert found == (SOURCE, DESTINATION, PREDICTED)
    assert feature.heads[0].head == "0.2" and feature.heads[0].share > 0.8
    assert feature.label.startswith('auto: fed by head 0.2 from a source that is on " cat"')
    edge = graph.edges(target=node.name, top=1)[0]
    assert edge.source == "L0:token@2" and edge.heads["0.2"] > 0.9 * edge.weight


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "mtc"}, "add --kind transcoder"),
        ({"kind": "transcoder", "attention": "lorsa"}, "choose one of sae, mtc, heads"),
        ({"kind": "transcoder", "token_features": True}, "token features describe the residual stream"),
        ({"kind": "transcoder", "architecture": "jumprelu"}, "a transcoder cannot be jumprelu"),
        ({"kind": "transcoder", "attention": "mtc", "focus": "a cat"}, "train on whole sequences"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        attribution.train("no model is loaded", tmp_path / "dicts", **settings)


def test_the_commands_work_on_multi_token_transcoders(qktrace, tmp_path):
    trained = qktrace(
        "train model --kind transcoder --attention mtc --tokens 1500 --width 64 --k 4 --context 16 --out mtc"
    )
    assert "Transcoders and multi-token transcoders" in trained and "attention 2" in trained
    assert "MLP 0" in qktrace("evaluate mtc")
    assert "cannot be adapted" in qktrace("train --from mtc --focus cat --out other", code=2)
    traced = qktrace(f"trace '{tiny.PROMPT}' --dictionaries mtc --target 5 --max-nodes 200 --out t.h5")
    assert "by each multi-token transcoder: L0" in traced
    assert "The MLP features of most effect" in qktrace("explain t.h5 --details")
    edges = qktrace("edges t.h5 --cross-position --top 2000 --json")
    name = next(edge["target"] for edge in edges if ":a" in edge["target"] and ":attn" not in edge["target"])
    card = qktrace(f"features t.h5 {name}")
    assert "Arrives at" in card and f"Carried by  {name[1]}." in card
    qktrace(f"features mtc {name} --label mine")
    assert qktrace("features mtc --search mine --json")[0]["name"] == name.partition("@")[0]
    assert qktrace("partners mtc --head 2.1 --feature L1:t3 --side key --json")["feature"] == "L1:t3"
    (tmp_path / "prompts.txt").write_text(f"{tiny.PROMPT}\na dog saw the dog\n")
    assert qktrace("profile mtc --prompts prompts.txt --head 1.0 --json")["moves"]
    assert qktrace("steer t.h5 --side key --node auto --controls 1 --json")["edits"]
    assert qktrace("edges t.h5 --side qk --json") and qktrace("paths t.h5 --json")
    through = qktrace("edges t.h5 --through-attention --top 3 --json")
    assert [edge["target"] for edge in through] == [graphs.load(tmp_path / "t.h5").outputs[0].name] * 3
    assert through[0]["source"] in qktrace("edges t.h5 --through-attention")
    assert "trace with transcoders" in qktrace("edges g.h5 --through-attention", code=2)
    qktrace("prune t.h5 --max-nodes 60 --out small.h5")
    qktrace("verify small.h5 --ablations 5")
    for suffix in ("json", "csv", "graphml", "html"):
        qktrace(f"export t.h5 --out t.{suffix}")
    exported = json.loads((tmp_path / "t.json").read_text())
    assert len({node["node_id"] for node in exported["nodes"]}) == len(exported["nodes"]) == 200
    assert {"lorsa", "cross layer transcoder"} <= {node["feature_type"] for node in exported["nodes"]}


@needs_chromium
def test_the_page_shows_a_multi_token_features_destinations_and_heads(page, transcoded_sets, tmp_path):
    graph = transcoded_sets("gpt2", "mtc").graph
    page.show(graph.export(tmp_path / "g.html")[0].as_uri())
    name = next(node.name for node in graph.nodes() if node.kind == "attn_feature")
    page.get_by_role("searchbox").fill(name)
    page.keyboard.press("Enter")
    card = page.locator(".panel").inner_text()
    assert "arrives at" in card and f"carried by{graph.feature(name).heads[0].head}" in card.replace("\n", "")
    assert "multi-token feature" in page.locator(".legend").text_content()
