"""The sums on real models in float32. They hold for any dictionaries, so these are barely trained."""

import pytest

import attribution
from scripts.benchmarks import exactness

pytestmark = pytest.mark.pretrained


@pytest.mark.filterwarnings("ignore:on this prompt")
@pytest.mark.parametrize(
    "model",
    [
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "EleutherAI/pythia-70m-deduped",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_sums_hold_in_float32(model, tmp_path, is_thorough):
    if model != "EleutherAI/pythia-70m-deduped" and not is_thorough:  # whose sums come nearest to the limits
        pytest.skip("the other models are for --all-cases")
    attribution.train(
        model, tmp_path / "dicts", tokens=600, width=128, k=8, context=16, device="cpu", bos=True
    )
    errors = exactness.measure(tmp_path / "dicts")
    for name, limit in vars(exactness.LIMITS).items():
        assert getattr(errors, name) <= limit, name


@pytest.mark.pretrained
def test_gpt2_smalls_known_heads_are_found():
    circuits = attribution.Circuits.load("openai-community/gpt2", device="cpu")
    heads, composition = circuits.heads(), circuits.composition("k")
    induction = sorted(heads, key=lambda own: -own.induction)[:5]
    assert {own.head for own in induction} == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert all(own.roles == ["induction"] for own in induction)
    assert next(own.roles for own in heads if own.head == "10.7") == ["copy suppression"]
    assert max(heads, key=lambda own: own.previous_token).head == "4.11"
    for head in ("5.1", "5.5", "6.9"):
        assert next(own.source for own in composition if own.target == head) == "4.11"


@pytest.fixture(scope="module")
def gpt2_small():
    return attribution.Tracer.load(model="openai-community/gpt2", device="cpu")


def matches(look):
    return [rule.positions for rule in look.rules if rule.kind == "match"]


def test_why_finds_the_name_mover_its_match_and_the_heads_that_inhibit_the_subject(gpt2_small):
    found = gpt2_small.why("When Mary and John went to the store, John gave a drink to")
    mover = next(head for head in found.heads if head.head == "9.9")
    assert (mover.query, mover.key, matches(mover)) == (14, 2, [[4, 10]])
    assert {"8.6", "8.10"} <= {feeder.head for feeder in mover.fed_by if feeder.side == "query"}
    assert mover.check.fits > 2 * mover.check.breaks


def test_why_finds_an_induction_heads_match_and_that_no_token_matters_to_the_head_behind_it(gpt2_small):
    prompt = "I always loved visiting Aunt Sally. Whenever I was feeling sad, Aunt"
    (head,) = gpt2_small.why(prompt, target=attribution.AttentionScore("5.5", 14, 6), top=1).heads
    feeders = {feeder.head: feeder for feeder in head.fed_by}
    assert matches(head) == matches(feeders["3.0"]) == [[5, 14]]
    assert (feeders["4.11"].side, feeders["4.11"].rules, feeders["4.11"].partly) == ("key", [], [])
    assert (head.reasons[0].query, head.reasons[0].key) == ("L5:from14@14", "L5:from5@6")


def test_the_head_that_carries_a_pronoun_leads_with_tests_and_without(gpt2_small):
    graph = gpt2_small.trace("So Mary is a really great friend, isn't")
    assert graph.explain().heads[0].head == gpt2_small.why(graph, top=1).heads[0].head == "10.9"
