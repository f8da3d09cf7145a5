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
