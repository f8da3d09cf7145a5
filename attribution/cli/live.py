"""The model behind `qktrace view --live`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from attribution.analysis.why.trying import tried_variant
from attribution.inputs.targets import chat
from attribution.interventions.steering.edits import parse_edit
from attribution.models.fingerprint import short_hash
from attribution.models.model import Prompt
from attribution.models.out_of_memory import is_out_of_memory
from attribution.run import Run, state_of
from attribution.tracer import Tracer
from attribution.tracing.provenance import dictionaries_key
from dictionaries.features.store import data_folder
from dictionaries.storage.manifest import at_revision
from graphs import Graph, Sweep, TermMatrix
from graphs.graph import data_of
from graphs.schema.features import FeatureTable
from graphs.schema.names import is_node_name
from graphs.schema.patching import Patching
from graphs.schema.routers import RouterChoice
from graphs.schema.tables import identity, units_in
from graphs.schema.tokens import printable, texts_in_context
from graphs.server.engine import OneNode, Steering, Sweeping, Terms, Tracing, Variant, Watch
from graphs.task import task_of


@contextmanager
def _refusing_when_full() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            "The model's device ran out of memory. Try a shorter prompt or fewer scales, or free some memory."
        ) from None


def _as_prompt(text: str, asked: Tracing) -> Prompt:
    return chat(text, None, None) if asked.chat else text


class LiveEngine:
    """It keeps the passes of the graph that was last asked about."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._latest: tuple[str, Run] | None = None

    @property
    def model_name(self) -> str:
        return at_revision(self._tracer._model.name, self._tracer._model.revision)

    @property
    def folder(self) -> Path:
        """For new graphs: one for each model, dictionaries and precision, since it works only on those."""
        model, attached = self._tracer._model, self._tracer._attached
        key = short_hash([model.signature, model.weights_dtype, dictionaries_key(attached)])
        return data_folder("traced", f"{Path(model.name).name}-{key[:8]}")

    @property
    def adds_bos(self) -> bool:
        return self._tracer._model.text_starts_with_bos

    def tokens(self, asked: Tracing) -> dict[str, Any]:
        model = self._tracer._model
        found: dict[str, Any] = {"prompt": [], "counterfactual": [], "problems": {}, "spaced": {}, "ids": {}}
        for name in ("prompt", "counterfactual", "target", "against"):
            if not (text := getattr(asked, name)):
                continue
            try:
                if name in found:
                    found["ids"][name] = model.prompt_ids(_as_prompt(text, asked))
                    spelled = list(map(model.spelling, found["ids"][name]))
                    found[name] = list(map(printable, texts_in_context(spelled)))
                    continue
                # After a word, the next token usually starts with a space.
                if asked.prompt[-1:].isalnum() and (spaced := model.spaced(text)):
                    found["spaced"][name] = spaced
                if not is_node_name(text):
                    model.vocabulary.single(text)
            except ValueError as error:
                found["problems"][name] = str(error)
        return found

    @_refusing_when_full()
    def trace(self, asked: Tracing, watch: Watch) -> Graph:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the graph carries them
            graph = self._tracer.trace(
                _as_prompt(asked.prompt, asked),
                target=asked.target,
                against=asked.against,
                counterfactual=_as_prompt(asked.counterfactual, asked) if asked.counterfactual else None,
            )
        try:
            return self.test(graph, watch)
        except ValueError as error:  # a prompt that is too long to test still has its graph
            notes = [f"the heads could not be tested, because {error}", *graph.provenance.warnings]
            return Graph(replace(data_of(graph), provenance=replace(graph.provenance, warnings=notes)))

    @_refusing_when_full()
    def test(self, graph: Graph, watch: Watch) -> Graph:
        watch(0.0)
        return self._tracer.with_why(graph, self._tracer.why(graph, watch=watch))

    @_refusing_when_full()
    def variant(self, graph: Graph, asked: Variant) -> dict[str, Any]:
        if (why := graph.why) is None:
            raise ValueError("the graph has no tests: add them with `qktrace explain --out`")
        state = state_of(self._run(graph))
        with self._tracer._model.watch.turn():
            return tried_variant(state, why, asked.changes, asked.position)

    @_refusing_when_full()
    def router(self, graph: Graph, asked: OneNode) -> RouterChoice:
        return self._run(graph).router(asked.node)

    @_refusing_when_full()
    def patch(self, graph: Graph, asked: Sweeping) -> Patching:
        return self._tracer.patch(task_of(graph), each=asked.each)

    @_refusing_when_full()
    def with_terms(self, graph: Graph, asked: Terms) -> Graph:
        return Graph(self._run(graph)._with_terms(data_of(graph), **asked.model_dump(exclude={"of"})))

    @_refusing_when_full()
    def terms(self, graph: Graph, asked: Terms) -> tuple[TermMatrix, FeatureTable, dict[int, bytes]]:
        run = self._run(graph)
        matrix = run.qk(
            asked.head, asked.query, asked.key, versus=asked.versus, basis=asked.basis, of=asked.of
        )
        return matrix, *state_of(run).labels.extract(units_in([matrix]))

    @_refusing_when_full()
    def expand(self, graph: Graph, asked: OneNode) -> Graph:
        return self._run(graph).expand(graph, asked.node)

    @_refusing_when_full()
    def steer(self, graph: Graph, asked: Steering) -> tuple[Sweep, list[str]]:
        edits = [
            parse_edit(text, "set" if "=" in text.rpartition("@")[2] else "scale") for text in asked.edits
        ]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            sweep = self._tracer.steer(graph, edits, **asked.model_dump(exclude={"edits"}))
        return sweep, [str(warning.message) for warning in caught]

    def _run(self, graph: Graph) -> Run:
        if self._latest is None or self._latest[0] != identity(graph.provenance):
            self._latest = None  # so that two are never held
            self._latest = identity(graph.provenance), self._tracer.run(graph)
        return self._latest[1]
