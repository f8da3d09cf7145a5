"""Tiny models with each kind of dictionary of sublayers, as fixtures."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import published_sets as sets
import pytest
import tiny
from transcoder_oracle import TranscoderOracle

import attribution

FAMILIES = ["gpt2", "neox", "gemma3"]  # a sequential one, a parallel one and one with post-norms
TRAINED = ["sae", "mtc", "heads"]
KINDS = [*TRAINED, "cross-layer", "sae_lens", "sparsify"]
TARGET = 5


@dataclass
class Transcoded:
    model: Path
    folder: Path
    plains: list

    @cached_property
    def tracer(self):
        return attribution.Tracer.load(
            self.folder, model=self.model, dtype="float64", device=tiny.DEVICE, bos=True
        )

    @cached_property
    def graph(self):
        return self.tracer.trace(tiny.PROMPT, target=TARGET, max_nodes=300)

    @cached_property
    def oracle(self):
        return TranscoderOracle(self.model, self.graph.token_ids, self.plains)

    def node(self, kind):
        """The name of the node of that kind with most effect, after the first block."""
        return next(node.name for node in self.graph.nodes() if node.kind == kind and node.layer > 0)


def d_heads(model):
    config = json.loads((model / "config.json").read_text())
    return tiny.N_HEADS * (config.get("head_dim") or tiny.D_MODEL // tiny.N_HEADS)


def _written(folder, model, kind):
    if kind in TRAINED:
        attribution.train(
            model, folder, kind="transcoder", attention=kind, device=tiny.DEVICE, **tiny.TRAINING
        )
        return sets.of_qktrace(folder)
    if kind == "cross-layer":
        return sets.circuit_tracer(folder, kind)
    if kind == "sparsify":  # MLP 1 and attention 2 have none
        return [
            sets.of_sparsify(folder, 0, "self_attn"),
            sets.of_sparsify(folder, 0, "mlp"),
            sets.of_sparsify(folder, 1, "self_attn"),
            sets.of_sparsify(folder, 2, "mlp", transcode=True, skip=True),
        ]
    return [  # attention 0 has none
        sets.of_sae_lens(folder, 0, "mlp.hook_in", predicts="hook_mlp_out"),
        sets.of_sae_lens(folder, 1, "attn.hook_z", d_in=d_heads(model)),
        sets.of_sae_lens(folder, 1, "hook_mlp_out"),
        sets.of_sae_lens(folder, 2, "hook_attn_out"),
        sets.of_sae_lens(folder, 2, "ln2.hook_normalized", predicts="hook_mlp_out"),
    ]


@pytest.fixture(scope="session")
def transcoded_sets(tmp_path_factory, setups):
    made = {}

    def get(family, kind):
        if (family, kind) not in made:
            folder = tmp_path_factory.mktemp(kind) / "set"
            model = setups(family).model
            made[family, kind] = Transcoded(model, folder, _written(folder, model, kind))
        return made[family, kind]

    return get


@pytest.fixture(params=[f"{family} {kind}" for kind in KINDS for family in FAMILIES])
def transcoded(request, transcoded_sets):
    """Every kind of dictionary of sublayers, on each of the three families."""
    return transcoded_sets(*request.param.split())


@pytest.fixture(params=[f"{FAMILIES[i % 3]} {kind}" for i, kind in enumerate(KINDS)])
def transcoded_once(request, transcoded_sets):
    """Every kind, on one family each."""
    return transcoded_sets(*request.param.split())
