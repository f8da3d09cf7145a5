from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import tiny
from oracle import Oracle

import attribution


@dataclass
class Setup:
    """A tiny model on disk with its dictionaries, traced in float64."""

    family: str
    model: Path
    dictionaries: Path

    @cached_property
    def tracer(self):
        return attribution.Tracer.load(self.dictionaries, dtype="float64", device="cpu")

    @cached_property
    def graph(self):
        """Unpruned, for the three likeliest tokens."""
        likeliest = self.tracer.trace(tiny.PROMPT, max_nodes=20).predictions[:3]
        return self.tracer.trace(tiny.PROMPT, target=[p.token_id for p in likeliest], max_nodes=None)

    @cached_property
    def oracle(self):
        return Oracle(self.model, self.dictionaries, self.graph.token_ids)

    def feature(self, layer, position):
        """The name of the feature with most effect there."""
        wanted = ("feature", layer, position)
        return next(n.name for n in self.graph.nodes() if (n.kind, n.layer, n.position) == wanted)


@pytest.fixture(scope="session")
def setups(tmp_path_factory):
    made = {}

    def get(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            tiny.model(family).save_pretrained(folder / "model")
            tiny.tokenizer().save_pretrained(folder / "model")
            attribution.train(folder / "model", folder / "dicts", device="cpu", **tiny.TRAINING)
            made[family] = Setup(family, folder / "model", folder / "dicts")
        return made[family]

    return get


@pytest.fixture(params=tiny.CONFIGS)
def each(request, setups):
    """Every family in turn."""
    return setups(request.param)


@pytest.fixture
def gpt2(setups):
    """One family, for what does not depend on the family."""
    return setups("gpt2")
