"""What a page may ask of the model, and the engine that answers it."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from graphs.graph import Graph
from graphs.qk.sources import QKBasis, Whose
from graphs.schema.features import FeatureTable
from graphs.schema.patching import Each, Patching
from graphs.schema.routers import RouterChoice
from graphs.schema.sweeps import Side, Sweep
from graphs.schema.terms import TermMatrix

Watch = Callable[[float], object]  # it is told the share of the tests that is done, and may raise


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Tracing(_Asked):
    prompt: str
    target: str | None = None
    against: str | None = None
    counterfactual: str | None = None
    chat: bool = False


class Terms(_Asked):
    head: str
    query: int
    key: int
    versus: int | Literal["rest"] | None = None
    basis: QKBasis = None
    of: Whose = "prompt"


class Sweeping(_Asked):
    each: Each


class OneNode(_Asked):
    node: str


class Variant(_Asked):
    position: int  # whose substitutes are wanted
    changes: Annotated[dict[int, int | str], Field(max_length=200)]  # by position, a token's id or its text


class Steering(_Asked):
    edits: Annotated[list[str], Field(max_length=200)]
    side: Side
    heads: str = "auto"
    scales: Annotated[list[float], Field(max_length=101)]
    freeze_others: bool = False
    follow: bool = False


class Engine(Protocol):
    @property
    def model_name(self) -> str: ...

    @property
    def adds_bos(self) -> bool: ...

    def tokens(self, asked: Tracing) -> dict[str, Any]:
        """The tokens of the prompt and of any twin, and what is wrong or doubtful about the request."""

    def trace(self, asked: Tracing, watch: Watch) -> Graph:
        """With the tests of `why`, or with a warning that says why it has none."""

    def test(self, graph: Graph, watch: Watch) -> Graph: ...

    def variant(self, graph: Graph, asked: Variant) -> dict[str, Any]:
        """What a tested graph's heads and prediction do on the changed prompt."""

    def router(self, graph: Graph, asked: OneNode) -> RouterChoice: ...

    def patch(self, graph: Graph, asked: Sweeping) -> Patching: ...

    def with_terms(self, graph: Graph, asked: Terms) -> Graph:
        """The graph with the matrices that those terms are worked out from."""

    def terms(self, graph: Graph, asked: Terms) -> tuple[TermMatrix, FeatureTable, dict[int, bytes]]:
        """With its features' descriptions, and their tokens' spellings."""

    def expand(self, graph: Graph, asked: OneNode) -> Graph: ...

    def steer(self, graph: Graph, asked: Steering) -> tuple[Sweep, list[str]]:
        """With any warnings."""
