"""The promise to programs: every shell and Python example in the manual runs.

Each page is followed from top to bottom in a folder of its own. The models that it names are tiny random
ones in a cache of the hub's, so the examples run nearly as they are written. `shrunk` and `IN_PYTHON`
make the only changes.
"""

import json
import re
import shlex
import shutil
from contextlib import chdir
from functools import partial
from itertools import pairwise, permutations
from pathlib import Path

import pytest
import torch
from hub import snapshot_folder
from huggingface_hub import constants
from manual import NOTEBOOK, PAGES, PROMPT, ROOT, blocks, examples, printed_by
from matplotlib import pyplot
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GraniteMoeConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

import graphs
from graphs.server.app import Server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # random models explain little, and say so

CANNOT_RUN = {
    "pip install": "it changes the environment; test_packages.py builds the wheel",
    "make test": "it runs this test",
    "gemma-scope": "the release is gigabytes, of a gated model; test_published.py has stand-ins",
    "--fetch": "it asks Neuronpedia; test_neuronpedia.py has a stand-in",
}
# Each has the layers and heads that the examples name.
MODELS = {
    "distilbert/distilgpt2": (GPT2Config, 6, 12),
    "openai-community/gpt2": (GPT2Config, 12, 12),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": (LlamaConfig, 18, 2),
    # Every expert is chosen, so that the one in the examples is.
    "ibm-granite/granite-3.1-1b-a400m-instruct": (
        partial(GraniteMoeConfig, num_local_experts=30, num_experts_per_tok=30),
        6,
        2,
    ),
}
TRAINING = {"tokens": 500, "epochs": 1, "width": 16, "k": 7, "context": 16, "precision": "float32"}
# A command with one of these words gets these options too. The first that fits is taken.
ADDED = {
    "--from": "--tokens 500",
    "train": " ".join(f"--{name} {value}" for name, value in TRAINING.items()),
    "--scan": "--tokens 500",
    "verify": "--ablations 5",
    "task": "--leading 2",
    "view": "--no-browser",
    "steer": "--controls 1",
    "--dictionaries": "",  # later examples name nodes that a small graph would lack
    "trace": "--max-nodes 250",
}
IN_PYTHON = {'{"preset": "quick"}': repr(TRAINING), 'search("mother")': 'search("")'}

IOI = "When {} and {} went to the store, {} gave a drink to".format
NAMES = ["Mary", "John", "Anna", "Paul", "Kate"]
# What the pages take for granted: the reader's own files, and those that the reader made on another page.
WRITTEN = {
    "prompts.txt": "The keys to the cabinet\nTourists rarely visit Port\n",
    "questions.jsonl": "".join(json.dumps({"text": IOI(*three)}) + "\n" for three in permutations(NAMES, 3)),
    "ioi.jsonl": "".join(
        json.dumps(
            {"prompt": IOI(a, b, b), "counterfactual": IOI(a, b, a), "target": f" {a}", "against": f" {b}"}
        )
        + "\n"
        for a, b in pairwise(NAMES)
    ),
    "labels.csv": "name,label\nL3:f1,a name\n",
}
FERRY = shlex.quote(PROMPT)
MADE_BY = {
    "ferry.h5": f"trace {FERRY} --model distilbert/distilgpt2 --token-features",
    "dicts/distilgpt2": "train distilbert/distilgpt2 --token-features",
    "dicts/gpt2": "train distilbert/distilgpt2",
    "dicts/transcoders": "train distilbert/distilgpt2 --kind transcoder --attention heads",
    "features.h5": f"trace {FERRY} --dictionaries dicts/distilgpt2",
    "graph.h5": f"trace {FERRY} --dictionaries dicts/distilgpt2",
    "transcoders.h5": "trace 'The ferry stopped at Port Ellery' --dictionaries dicts/transcoders",
    "twin.h5": f"trace '{IOI(*NAMES[:2], 'John')}' --counterfactual '{IOI(*NAMES[1:4])}' "
    "--model openai-community/gpt2",
    "yellow.h5": "trace 'The keys to the cabinet' --model distilbert/distilgpt2",
    "red.h5": "trace 'The keys to the store' --model distilbert/distilgpt2",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder with the models, in which each file of `MADE_BY` is made once."""
    folder = tmp_path_factory.mktemp("manual")
    words = ByteLevelBPETokenizer()  # each word of the examples is one token
    code = "".join(code for page in PAGES for _, code in blocks(page))
    texts = [code, " ".join(["", *NAMES, *re.findall(r'"([A-Z]\w+)"', code)])]
    words.train_from_iterator(texts, min_frequency=1, special_tokens=["<s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<s>")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 24, "n_inner": 16, "intermediate_size": 16}
    sizes |= {"max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.4}
    for name, (family, n_layers, n_heads) in MODELS.items():
        torch.manual_seed(0)
        config = family(num_hidden_layers=n_layers, num_attention_heads=n_heads, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(snapshot_folder(folder / "hub", name))
        tokenizer.save_pretrained(snapshot_folder(folder / "hub", name))
    return folder


def shrunk(words):
    """The command in one process, with no browser, tiny training, and features that this training has."""
    if words[0] == "torchrun":
        words = ["qktrace", *words[words.index("attribution.cli") + 1 :]]
    words = ["distilbert/distilgpt2" if word == "MODEL" else word for word in words]
    words += next((options for word, options in ADDED.items() if word in words), "").split()

    def nodes_like(pattern):
        graph = graphs.load(next(word for word in words if word.endswith(".h5")))
        return [node for node in graph.nodes() if re.fullmatch(pattern, node.name)], len(graph.tokens)

    def ours(found):
        unit, index, position = found.groups()
        if position is None:
            return f"{unit}{int(index) % 2}"
        nodes, n_tokens = nodes_like(rf"{unit}\d+@\d+")
        active = [node.name for node in nodes if node.position == int(position) % n_tokens]
        return active[int(index) % len(active)]

    def nearest(found):
        """A token's direction may be inactive at the page's position."""
        direction, position = found[1], int(found[2])
        active = [node.position for node in nodes_like(rf"{direction}c?\d+@\d+")[0]]
        return f"{direction}@{min(active, key=lambda other: abs(other - position), default=position)}"

    words = [re.sub(r"^(L\d+:after)@(\d+)$", nearest, word) for word in words]
    return [re.sub(r"(L\d+:(?:f|t|n|onc))(\d+)(?:@(-?\d+))?", ours, word) for word in words]


def provide(names, shared):
    for name in names:
        if name in WRITTEN:
            Path(name).write_text(WRITTEN[name])
        elif name == "annotations.json":  # as a page of ferry.h5 downloads it
            work = {"pinned": [], "labels": {}, "notes": {"L0:token@6": "Seen."}, "supernodes": {}}
            Path(name).write_text(json.dumps({"graph": graphs.load("ferry.h5").provenance.request, **work}))
        elif name in MADE_BY and not Path(name).exists():
            if not (shared / name).exists():
                with chdir(shared):
                    run(["qktrace", *shlex.split(MADE_BY[name]), "--out", name], shared)
            if not Path(name).exists():
                (shutil.copytree if (shared / name).is_dir() else shutil.copy)(shared / name, name)


def run(words, shared):
    provide([word for before, word in pairwise(words) if before != "--out"], shared)
    return printed_by(shrunk(words))


def can_run(example):
    return isinstance(example, str) or not any(mark in " ".join(example) for mark in CANNOT_RUN)


@pytest.mark.parametrize(
    "page",
    [page for page in [*PAGES, NOTEBOOK] if any(map(can_run, examples(page)))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_every_example_runs(page, shared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(shared / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(Server, "run", lambda server: server._socket.close())
    namespace = {}
    for example in filter(can_run, examples(page)):
        if isinstance(example, str):
            provide(re.findall(r'(?:load|File|patch)\(\s*"(.*?)"', example), shared)
            for real, small in IN_PYTHON.items():
                example = example.replace(real, small)
            exec(example, namespace)
            assert capsys.readouterr().out or "print(" not in example
        else:
            assert run(example, shared)
    pyplot.close("all")


@pytest.mark.parametrize("mark", CANNOT_RUN)
def test_what_is_left_out_is_still_in_the_manual(mark):
    assert any(mark in " ".join(example) for page in PAGES for example in examples(page))
