"""Tiny models with their dictionaries, as fixtures."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest
import tiny
from oracle import Oracle
from token_oracle import TokenOracle
from write_oracle import WriteOracle

import attribution
from dictionaries.corpus.activations import write_shard
from dictionaries.storage import user_cache


@dataclass
class Setup:
    """A tiny model on disk with its dictionaries, traced in float64."""

    family: str
    kind: str
    model: Path
    dictionaries: Path | None
    token_features: str = ""  # trained with the dictionaries, or fitted at trace time

    @cached_property
    def tracer(self):
        options = {
            "dtype": "float64",
            "device": tiny.DEVICE,
            "token_features": self.token_features == "fitted",
        }
        return attribution.Tracer.load(self.dictionaries, model=self.model, bos=True, **options)

    @cached_property
    def calibration(self):
        """The file of its token features."""
        if self.token_features == "trained":
            return self.dictionaries / "tokens.safetensors"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(user_cache, "user_cache_path", lambda name: self.model.parent / "cache")
            attribution.Tracer.load(
                model=self.model, dtype="float64", device=tiny.DEVICE, token_features=True
            )
        (path,) = (self.model.parent / "cache").rglob("*.safetensors")
        return path

    @cached_property
    def circuits(self):
        return attribution.Circuits.load(self.model, dtype="float64", device=tiny.DEVICE, bos=True)

    @cached_property
    def graph(self):
        """Unpruned, for the three likeliest tokens."""
        likeliest = self.tracer.trace(tiny.PROMPT, max_nodes=20).predictions[:3]
        return self.tracer.trace(tiny.PROMPT, target=[p.token_id for p in likeliest], max_nodes=None)

    @cached_property
    def oracle(self):
        given = self.model, self.dictionaries, self.graph.token_ids
        if self.token_features:
            return TokenOracle(*given, self.calibration, first=self.token_features == "trained")
        return Oracle(*given)

    @cached_property
    def writer(self):
        """The model with no dictionaries."""
        return attribution.Tracer.load(model=self.model, dtype="float64", device=tiny.DEVICE, bos=True)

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

    def make(family, kind, token_features):
        if token_features == "fitted":
            plain = get(family, kind or "sae")
            return replace(
                plain, kind=kind, dictionaries=kind and plain.dictionaries, token_features="fitted"
            )
        folder = tmp_path_factory.mktemp(family)
        tiny.model(family).save_pretrained(folder / "model")
        tiny.tokenizer().save_pretrained(folder / "model")
        settings = tiny.WITH_TOKEN_FEATURES if token_features else tiny.TRAINING
        attribution.train(folder / "model", folder / "dicts", kind=kind, device=tiny.DEVICE, **settings)
        return Setup(family, kind, folder / "model", folder / "dicts", token_features)

    def get(family, kind="sae", token_features=""):
        """With no `kind` there are no dictionaries."""
        if (wanted := (family, kind, token_features)) not in made:
            made[wanted] = make(*wanted)
        return made[wanted]

    return get


PLAIN = [*tiny.CONFIGS, "gpt2 crosscoder", "neox crosscoder", "gemma3 crosscoder"]
WITH_TOKEN_FEATURES = [
    "gpt2 sae trained",
    "gemma3 crosscoder trained",
    "neox sae fitted",
    "olmo2 crosscoder fitted",
]


@pytest.fixture(params=PLAIN + WITH_TOKEN_FEATURES)
def each(request, setups):
    """Every family in turn, and every kind of dictionary, with token features and without."""
    return setups(*request.param.split())


@pytest.fixture(params=PLAIN)
def plain(request, setups):
    return setups(*request.param.split())


@pytest.fixture(params=[*WITH_TOKEN_FEATURES, "gpt2 alone", "llama alone"])
def with_tokens(request, setups):
    family, kind, *how = request.param.split()
    return setups(family, None, "fitted") if kind == "alone" else setups(family, kind, *how)


@pytest.fixture
def classes(setups):
    """One family's dictionaries, trained with token features."""
    return setups("gpt2", "sae", "trained")


@pytest.fixture(params=tiny.CONFIGS)
def family(request, setups):
    """Every family in turn, for what does not depend on the dictionaries."""
    return setups(request.param)


@pytest.fixture
def crosscoder(setups):
    return setups("gpt2", "crosscoder")


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path_factory, monkeypatch):
    """Examples of published SAEs go to the user's data folder, which tests must leave alone, as the cache."""
    folder = tmp_path_factory.mktemp("data")
    monkeypatch.setattr("dictionaries.features.store.user_data_path", lambda name: folder)
    monkeypatch.setattr("graphs.io.atomic.user_data_path", lambda name: folder)
    monkeypatch.setattr("graphs.server.graph_files.user_data_path", lambda name: folder)
    root = tmp_path_factory.getbasetemp()
    cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"  # one for the whole run
    monkeypatch.setattr("dictionaries.storage.user_cache.user_cache_path", lambda name: cache)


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
