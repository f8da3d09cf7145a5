from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import tiny
from oracle import Oracle
from write_oracle import WriteOracle

import attribution
from dictionaries.corpus.cache import write_shard


@dataclass
class Setup:
    """A tiny model on disk with its dictionaries, traced in float64."""

    family: str
    kind: str
    model: Path
    dictionaries: Path

    @cached_property
    def tracer(self):
        return attribution.Tracer.load(self.dictionaries, dtype="float64", device="cpu")

    @cached_property
    def circuits(self):
        return attribution.Circuits.load(self.model, dtype="float64", device="cpu")

    @cached_property
    def graph(self):
        """Unpruned, for the three likeliest tokens."""
        likeliest = self.tracer.trace(tiny.PROMPT, max_nodes=20).predictions[:3]
        return self.tracer.trace(tiny.PROMPT, target=[p.token_id for p in likeliest], max_nodes=None)

    @cached_property
    def oracle(self):
        return Oracle(self.model, self.dictionaries, self.graph.token_ids)

    @cached_property
    def writer(self):
        """The model with no dictionaries."""
        return attribution.Tracer.load(model=self.model, dtype="float64", device="cpu")

    @cached_property
    def write_graph(self):
        return self.writer.trace(tiny.PROMPT, target=5, max_nodes=tiny.WRITE_NODES)

    @cached_property
    def write_oracle(self):
        return WriteOracle(self.model, self.write_graph.token_ids)

    def feature(self, layer, position):
        """The name of the feature with most effect there."""
        wanted = ("feature", layer, position)
        return next(n.name for n in self.graph.nodes() if (n.kind, n.layer, n.position) == wanted)


@pytest.fixture(scope="session")
def setups(tmp_path_factory):
    made = {}

    def get(family, kind="sae"):
        if (family, kind) not in made:
            folder = tmp_path_factory.mktemp(family)
            tiny.model(family).save_pretrained(folder / "model")
            tiny.tokenizer().save_pretrained(folder / "model")
            attribution.train(folder / "model", folder / "dicts", kind=kind, device="cpu", **tiny.TRAINING)
            made[family, kind] = Setup(family, kind, folder / "model", folder / "dicts")
        return made[family, kind]

    return get


@pytest.fixture(params=[*tiny.CONFIGS, "gpt2 crosscoder", "neox crosscoder", "gemma3 crosscoder"])
def each(request, setups):
    """Every family in turn, and both kinds of dictionary."""
    return setups(*request.param.split())


@pytest.fixture(params=tiny.CONFIGS)
def family(request, setups):
    """Every family in turn, for what does not depend on the dictionaries."""
    return setups(request.param)


@pytest.fixture
def crosscoder(setups):
    return setups("gpt2", "crosscoder")


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path_factory, monkeypatch):
    """Examples of published SAEs go to the user's data folder, which tests must leave alone."""
    folder = tmp_path_factory.mktemp("data")
    monkeypatch.setattr("dictionaries.features.store.user_data_path", lambda name: folder)


@pytest.fixture
def gpt2(setups):
    """One family, for what does not depend on the family."""
    return setups("gpt2")


@pytest.fixture
def cached(monkeypatch):
    """Every batch that goes into a cache of residuals, and whether it is of focus contexts."""
    seen = []

    def recording(path, batches, focus=False):
        batches = list(batches)
        seen.extend((batch, focus) for batch in batches)
        write_shard(path, batches, focus)

    monkeypatch.setattr("dictionaries.corpus.shards.write_shard", recording)
    return seen
