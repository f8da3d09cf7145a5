"""Automatic labels, on features that were planted by hand in made-up text."""

import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
import tiny
import torch

from attribution.models.loading import load_model
from dictionaries.corpus.activations import ActivationCache, write_shard
from dictionaries.corpus.sampling import Batch, Recorder, read
from dictionaries.features import label_scoring
from dictionaries.features.firings import UNUSED, Firings, TextProperties
from graphs import Component
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.tokens import texts_in_context
from graphs.wording.labels import Description, Facts

N, LENGTH = 240, 33
ID = {text: tiny.encode(text)[0] for text in 'abcdefghijklmnopqrstuvwxyz"()0123456789'}
DIGITS = [ID[digit] for digit in "0123456789"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A model in which digits have like embeddings, its text, its predictions, and the properties of that."""
    stock = tiny.model("gpt2")
    with torch.no_grad():
        stock.transformer.wte.weight[DIGITS] += stock.transformer.wte.weight[DIGITS[0]].clone() * 3
    model = load_model(stock, tokenizer=tiny.tokenizer())
    drawn = np.random.default_rng(0).choice([i for text, i in ID.items() if text not in "()"], (N, LENGTH))
    drawn[:, 0] = 0
    for row in range(0, N, 2):
        drawn[row, [2 + row % 20, 9 + row % 20]] = ID["("], ID[")"]
    for row in range(1, N, 4):
        drawn[row, 20 + row % 7 : 25 + row % 7] = drawn[row, 3:8]
    sequences = torch.from_numpy(drawn)
    path = tmp_path_factory.mktemp("text") / "shard"
    with torch.no_grad():
        write_shard(path, [read(Recorder(model, [], LENGTH), sequences)])
        among = torch.tensor(list(ID.values()))
        expected = among[stock(sequences).logits[..., among].argmax(-1)].numpy()
    return model, drawn, expected, TextProperties(model, ActivationCache([path]))


def labelled(text, activations, promoted=(-1, -1, -1)):
    """The label of one feature, and the columns of its test."""
    model, _, _, properties = text
    values = activations[:, 1:].ravel().astype(np.float32)
    rows = np.flatnonzero(values)
    with torch.no_grad():
        firings = Firings(rows, np.zeros_like(rows), values[rows], 1)
        columns = label_scoring.tested_labels(properties, firings, np.array([promoted]))
    table = FeatureTable.of(Kind.FEATURE, layer=np.ones(1, int), index=np.zeros(1, int), **columns)
    return Description(table, 0, model.spelling).feature().label, columns


def test_a_copy_of_an_earlier_sequence_neither_chooses_nor_tests_a_label(text, tmp_path):
    model, drawn, _, _ = text
    sequences = torch.from_numpy(drawn[[0, 1, 0, 1, 2]])
    write_shard(tmp_path / "shard", [Batch(sequences, {})])
    is_unused = TextProperties(model, ActivationCache([tmp_path / "shard"])).part.reshape(5, -1) == UNUSED
    assert is_unused[2:4, 5:].all() and not is_unused[[0, 1, 4]].any()


TESTED = {"label_kind": "on", "label_tokens": [0, -1, -1], "label_numbers": [0, 0], "label_score": 0.9}
UNTESTED = {"on_tokens": [0, 1], "on_shares": [0.9, 0.0], "after_tokens": [2, 3], "after_shares": [0.1, 0.1]}


@pytest.mark.parametrize(
    ("columns", "label", "is_read"),
    [
        (TESTED | {"label_passed": True}, 'auto: on "Aunt" (r=0.90)', True),
        (TESTED | {"label_passed": False}, "auto: unlabelled", False),
        (UNTESTED | {"firings": 99}, 'auto: on "Aunt" 90%', False),
        ({"old_label": 'varied tokens, promotes "s"'}, 'auto: varied tokens, promotes "s"', False),
        ({"label": "auto: unlabelled"}, "auto: unlabelled", True),
        ({"label": "feature"}, "feature", True),
        (None, "feature", False),
    ],
)
def test_only_a_label_that_passed_or_a_persons_can_be_read_whatever_its_words(columns, label, is_read):
    description = columns and Description(described(**columns), 0, SPELLINGS)
    component = Component(Facts(NodeName(Kind.FEATURE, 1, 1, 0), description=description))
    assert (component.label, component.is_labelled) == (label, is_read)
    assert asdict(pickle.loads(pickle.dumps(component))) == {
        "name": "L1:f0@1",
        "label": label,
        "activation": 1,
    }


def everywhere(tokens, holds):
    """`holds` is given the tokens up to a position, without BOS."""
    return np.array([[p > 0 and holds(row[1 : p + 1]) for p in range(LENGTH)] for row in tokens.tolist()])


def pairs(tokens):
    return list(zip([0, *tokens], tokens, strict=False))


@pytest.mark.parametrize(
    ("holds", "label"),
    [
        (lambda so_far: so_far[-1] == ID["q"], 'on "q"'),
        (lambda so_far: so_far[-2:-1] == [ID["k"]], 'after "k"'),
        (lambda so_far: ID["z"] in so_far[-9:-1], 'up to 8 tokens after "z"'),
        (lambda so_far: so_far[-1] in so_far[:-1], "on a repeated token"),
        (lambda so_far: pairs(so_far)[-1] in pairs(so_far)[:-1], "in a repeated phrase"),
        (lambda so_far: so_far.count(ID['"']) % 2 == 1, "inside quotes"),
        (lambda so_far: so_far.count(ID["("]) > so_far.count(ID[")"]), "inside brackets"),
        (lambda so_far: len(so_far) <= 3, "at positions 1-3"),
    ],
)
def test_a_planted_feature_gets_the_label_that_describes_it(text, holds, label):
    assert labelled(text, everywhere(text[1], holds))[0] == f"auto: {label} (r=1.00)"


def test_a_pair_is_named_when_neither_token_alone_tells(text):
    tokens = text[1]
    counts = np.unique((tokens[2::3, 1:-1] << 16) + tokens[2::3, 2:], return_counts=True)
    first, second = divmod(int(counts[0][counts[1].argmax()]), 1 << 16)
    label, _ = labelled(text, everywhere(tokens, lambda so_far: so_far[-2:] == [first, second]))
    first, second = (tiny.tokenizer().decode(token).replace('"', '\\"') for token in (first, second))
    assert label == f'auto: on "{second}" after "{first}" (r=1.00)'


def test_the_next_token_and_the_models_expectation_are_told_apart(text):
    _, tokens, expected, _ = text
    assert labelled(text, np.roll(tokens, -1, axis=1) == ID["m"])[0] == 'auto: before "m" (r=1.00)'
    label, columns = labelled(text, expected == np.bincount(expected.ravel()).argmax())
    assert label.startswith("auto: expecting ") and columns["label_score"][0] > 0.95


def test_a_label_never_claims_three_tokens_where_a_class_serves(text):
    label, columns = labelled(text, np.isin(text[1], DIGITS))
    assert label.startswith("auto: on ") and " and the like " in label
    assert set(columns["label_tokens"][0]) < set(DIGITS)


def test_the_score_is_the_correlation_on_the_sequences_that_did_not_choose_the_label(text):
    tokens = text[1]
    noise = np.random.default_rng(1).random(tokens.shape)
    activations = (tokens == ID["q"]) * (1 + noise) + (noise < 0.02)
    label, columns = labelled(text, activations)
    held_out = [own[2::3, 1:].ravel() for own in (activations, tokens == ID["q"])]
    assert columns["label_score"][0] == pytest.approx(np.corrcoef(*held_out)[0, 1])
    assert label == f'auto: on "q" (r={columns["label_score"][0]:.2f})'


def test_a_label_that_holds_only_where_it_was_chosen_fails(text):
    activations = text[1] == ID["q"]
    activations[2::3] = text[1][2::3] == ID["r"]
    label, columns = labelled(text, activations)
    assert (label, columns["label_kind"][0]) == ("auto: unlabelled", "on")


@pytest.mark.parametrize("density", [0.0005, 0.01, 0.3])
def test_features_that_fire_at_random_are_unlabelled(text, density):
    for seed in range(20):
        assert (
            labelled(text, np.random.default_rng(seed).random(text[1].shape) < density)[0]
            == "auto: unlabelled"
        )


SPELLINGS = [b"Aunt", b"Uncle", b"Mr", b"Mrs", b"\xe4\xbd", b"\xa0"].__getitem__


def described(**columns):
    return FeatureTable.of(
        Kind.FEATURE, index=np.zeros(1, int), **{name: np.array([x]) for name, x in columns.items()}
    )


EXAMPLE = {
    "example_tokens": [[2, 4, 5, 0]],
    "example_activations": [[0.0, 0.0, 3.0, 0.0]],
    "example_peak": [2],
    "example_quantile": [1.0],
    "example_focus": [False],
}


@pytest.mark.parametrize(
    ("on", "after", "spread", "label"),
    [
        ([0.9, 0.05], [0.1, 0.1], 0.9, 'auto: on "Aunt" 90%'),
        ([0.05, 0.04], [0.4, 0.3], 0.9, 'auto: after "Mr" "Mrs" 70%'),
        ([0.9, 0.05], [0.6, 0.01], 0.9, 'auto: on "Aunt" 90%, after "Mr" 60%'),
        ([0.05, 0.04], [0.1, 0.1], 0.1, "auto: near position 7"),
        ([0.05, 0.04], [0.1, 0.1], 0.9, 'auto: unlabelled, as in "Mr[你]"'),
    ],
)
def test_features_that_were_described_without_a_test_give_their_tokens_shares(on, after, spread, label):
    columns = {"on_tokens": [0, 1], "on_shares": on, "after_tokens": [2, 3], "after_shares": after}
    table = described(**columns, **EXAMPLE, position_spread=spread, position_mean=7.2, firings=99)
    assert Description(table, 0, SPELLINGS).feature().label == label
    rare = replace(table, firings=np.array([2]))
    assert Description(rare, 0, SPELLINGS).feature().label == 'auto: unlabelled, as in "Mr[你]"'
    assert rare.relevance("aunt", [0]) < table.relevance("aunt", [0]) / 5


def test_part_of_a_character_shows_as_that_character(gpt2):
    test = {"label_kind": "on", "label_tokens": [5, -1, -1], "label_score": 0.9, "label_passed": True}
    feature = Description(described(**test, **EXAMPLE), 0, SPELLINGS).feature()
    assert feature.label == 'auto: on "你⟨2/2⟩" (r=0.90)'
    assert feature.examples[0].texts == ["Mr", "", "你", "Aunt"]
    assert texts_in_context([b"a\xc3", b"\xa9b\xe2", b"c"]) == ["aé⟨1/2⟩", "é⟨2/2⟩b\\xe2", "c"]
    assert gpt2.writer.trace("a é", max_nodes=20).tokens[-2:] == ["é⟨1/2⟩", "é⟨2/2⟩"]
