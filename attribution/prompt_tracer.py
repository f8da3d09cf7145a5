"""Tracing prompts, expanding scores and steering."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from attribution.analysis.heads.partners import partners
from attribution.analysis.heads.profile import profile
from attribution.analysis.heads.results import HeadProfile, Partners
from attribution.analysis.verification.results import Verification
from attribution.analysis.verification.verify import verify
from attribution.analysis.why.answering import greedy_answer, most_dependent
from attribution.analysis.why.storing import with_tests
from attribution.analysis.why.why import why
from attribution.features.cards import Labeller
from attribution.inputs import defaults
from attribution.inputs.prompt_files import Chat, Entry, Prompts, entries_of
from attribution.inputs.targets import Against, Direction, Estimate, Reading, Target
from attribution.interventions.steering.choosing import Chooser, Edits, Heads
from attribution.interventions.steering.generation import Sampling
from attribution.interventions.steering.sweep import checked_scales, sweep
from attribution.models.guard import uses_model
from attribution.models.model import Prompt, unpadded
from attribution.run import Run, state_of, traced
from attribution.tracing.answers import read_answers
from attribution.tracing.metrics import check_measure, make_metric
from attribution.tracing.objectives import as_asked
from attribution.tracing.prompt_batch import Batch, TracedPrompt
from attribution.tracing.provenance import computation_key
from attribution.tracing.request import chosen_reading, make_request, request_of
from attribution.tracing.terms import QKTerms, SideBases
from attribution.tracing.trace import check_size
from attribution.tracing.tracer_base import TracerBase
from attribution.tracing.twins import steps_of, twin_ids
from graphs import Graph, TermMatrix, Why
from graphs.explanation import HEADS
from graphs.graph import data_of
from graphs.io.atomic import check_writable
from graphs.qk.clusters import SIMILARITY, Ends, HeadClusters, together
from graphs.qk.comparison import Comparison, compare
from graphs.qk.rivals import Competition
from graphs.qk.sources import Whose
from graphs.schema.metrics import Measure
from graphs.schema.names import whole_number
from graphs.schema.ranking import check_top
from graphs.schema.sweeps import Side, Sweep
from graphs.schema.terms import Versus
from graphs.schema.tokens import quote, texts_in_context


class PromptTracer(TracerBase):
    """The part of a `Tracer` that is about one prompt or one head."""

    @uses_model
    def why(
        self,
        prompt: Prompt | Graph,
        *,
        target: Target = None,
        against: Against = None,
        position: int | None = None,
        metric: Measure | None = None,
        counterfactual: Prompt | None = None,
        top: int = HEADS,
        generate: int | None = None,
        watch: Callable[[float], object] | None = None,
    ) -> Why:
        """The `top` heads behind the next token, by patching, each with a tested reason for its look.

        The question is the log-odds of the likeliest token or of the `target` tokens. Any other target is as
        in `trace`. Heads are patched from twins that it writes itself, or from the `counterfactual`.
        A graph gives its own prompt, target and twin.
        With `generate`, the model first answers with up to that many tokens. The question is then the token
        of that answer that follows `position`, or by default the one that depends most on the prompt.
        `watch` is told the share of the tests that is done, and stops them if it raises.
        """
        asked: dict[str, Any] = {"target": target, "against": against, "position": position, "metric": metric}
        asked["counterfactual"] = counterfactual
        check_top(top := whole_number(top, "a number of heads"))
        if generate is not None:
            return self._why_answer(prompt, generate, asked, top, watch)
        if not isinstance(prompt, Graph):
            ids = self._model.prompt_ids(prompt)
            unused = dict.fromkeys(("max_nodes", "reading", "estimate", "steps"))
            request = make_request(self._model, self._attached, ids, **asked, **unused)
            return why(self._pass(request.token_ids), request, top, watch)
        if given := [name for name, value in asked.items() if value is not None]:
            raise ValueError(f"a graph has its own question: leave out {given[0]}, or give the prompt")
        state = self._rerun(prompt)
        return why(state, as_asked(state.forward, request_of(data_of(prompt))), top, watch)

    def _why_answer(
        self,
        prompt: Prompt | Graph,
        most: int,
        asked: dict[str, Any],
        top: int,
        watch: Callable[[float], object] | None,
    ) -> Why:
        if isinstance(prompt, Graph) or any(
            asked[name] is not None for name in ("target", "against", "metric")
        ):
            raise ValueError(
                "the generated answer is the target: give a prompt, and no target, against or metric"
            )
        model = self._model
        ids = model.prompt_ids(prompt)
        twin = [] if asked["counterfactual"] is None else twin_ids(model, ids, asked["counterfactual"])
        answer = greedy_answer(model, ids, most)
        texts = texts_in_context(list(map(model.spelling, answer)))
        if asked["position"] is None:
            number = most_dependent(self._pass(ids + answer[:-1]), answer, twin)
        elif (number := model.extent(ids + answer[:-1]).position(asked["position"]) + 1 - len(ids)) < 0:
            raise ValueError(
                f"position {asked['position']} is within the prompt: the tokens of the answer "
                f"{quote(''.join(texts))} follow positions {len(ids) - 1}-{len(ids) + len(answer) - 2}"
            )
        before = answer[:number]
        other = unpadded(twin + before) if twin else None
        found = self.why(
            unpadded(ids + before), target=answer[number], counterfactual=other, top=top, watch=watch
        )
        return replace(found, answer=texts, answer_start=len(ids))

    @uses_model
    def with_why(self, graph: Graph, found: Why) -> Graph:
        """The graph with these tests and their heads' QK terms, which are then saved in its file."""
        if not isinstance(found, Why):
            raise ValueError(f"{found!r:.60} is no result of why: give what Tracer.why(graph) returns")
        return Graph(with_tests(self._rerun(graph), data_of(graph), found))

    @uses_model
    def trace(
        self,
        prompt: Prompt,
        *,
        target: Target = None,
        against: Against = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading | None = None,
        metric: Measure | None = None,
        counterfactual: Prompt | None = None,
        estimate: Estimate | None = None,
        steps: int | None = None,
    ) -> Graph:
        """The attribution graph of `prompt`: text, token ids, or a chat's messages.

        `target` is one or more next tokens, as text or ids; by default the likeliest. Each logit is taken
        less that of `against`, or less the mean, at `position`, by default the last. A dict gives each token
        a weight in their sum. With a `metric`, or several tokens `against`, the graph explains one number:
        the targets' `logit`, `log-probability` or `probability`, less the others'. The target may instead be
        a function of the logits, the name of a node that has inputs, a `Direction` or an `AttentionScore`.
        A text of several tokens is fed in turn, and the graph explains their summed log-probability.
        With a `counterfactual` of the same length, the graph explains what differs between the two prompts.
        Its effects are by `integrated` gradients, or by the prompt's own `gradient`. Without `steps`, as many
        are taken as make the effects add up.
        `max_nodes=None` keeps every node that has a path to the target.
        `reading` says what a node's edges add up to. By default that is its `effect` with no dictionaries or
        with a twin, and otherwise its `decoder` dotted with the residual. With `encoder` it is a feature's
        pre-activation.
        """
        ids = self._model.prompt_ids(prompt)
        request = make_request(
            self._model,
            self._attached,
            ids,
            target=target,
            against=against,
            position=position,
            max_nodes=max_nodes,
            reading=reading,
            metric=metric,
            counterfactual=counterfactual,
            estimate=estimate,
            steps=steps,
        )
        check_size(self._model, self._attached, request, self._budget(request.token_ids))
        return traced(Run(self._pass(request.token_ids)), request)

    @uses_model
    def trace_prompts(
        self,
        prompts: Prompts,
        out: str | os.PathLike[str],
        *,
        target: Target = None,
        against: Against = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        overwrite: bool = False,
        metric: Measure | None = None,
        estimate: Estimate | None = None,
        steps: int | None = None,
        twin_column: str | None = None,
    ) -> list[TracedPrompt]:
        """Save a graph in the folder `out` for each prompt of a list, a text file or a table.

        A graph that is already there is reused, and a bad line is reported and passed over. Under torchrun
        the processes share the lines. `target` and `against` are for the lines that have none of their own.
        With `chat`, `system` or `prefill`, each text is a user's message. `estimate` and `steps` are for the
        lines that have a counterfactual, and `twin_column` says which column holds that, if several could.
        """
        chosen_reading(reading, self._attached)
        check_measure(metric)
        steps_of(estimate, steps)
        check_writable(Path(out) / "graph.h5")
        entries = entries_of(prompts, Chat.if_asked(chat, system, prefill), twin_column)
        shared = {"target": target, "against": against, "position": position, "metric": metric}
        entries, notes = read_answers(self._model, entries, shared)
        for note in notes:
            warnings.warn(note, stacklevel=3)

        def prepare(entry: Entry) -> tuple[str, Callable[[], Graph]]:
            asked = dict(entry.target)
            asked.update(
                max_nodes=max_nodes, reading=reading, counterfactual=entry.twin, estimate=None, steps=None
            )
            if entry.twin is not None:
                asked.update(estimate=estimate, steps=steps)
            ids = self._model.prompt_ids(entry.prompt)
            request = make_request(self._model, self._attached, ids, **asked)
            work = partial(self.trace, unpadded(ids), **asked)
            return computation_key(self._model, self._attached, request.settings), work

        return Batch(Path(out), prepare, self._model, overwrite).trace(entries)

    @uses_model
    def with_function(self, graph: Graph, function: Callable[[Any], Any]) -> Graph:
        """A graph from a file, joined again with the function of the logits that it explains.

        No file can hold a function, and `expand`, `verify` and `steer` run it.
        """
        provenance = data_of(graph).provenance.metric
        if (
            provenance is None
            or provenance.signature != make_metric(self._model, function, None, None).metric.signature
        ):
            raise ValueError("the graph was not traced with this function: give the one that was its target")
        return Graph(replace(data_of(graph), function=function))

    @uses_model
    def run(self, prompt: Prompt | Graph) -> Run:
        """One forward pass of a prompt, or of a graph's, for many traces, expansions and QK terms."""
        return Run(self._rerun(prompt), prompt) if isinstance(prompt, Graph) else Run(self._read(prompt))

    @uses_model
    def expand(self, graph: Graph, nodes: str | Sequence[str], *, top: int = defaults.EXPAND_INPUTS) -> Graph:
        """The graph with each node's `top` strongest missing inputs, and all their edges to its nodes.

        A node may be an error, and need not be in the graph. A whole head or MLP is opened into its `top`
        keys or neurons of most effect. For many expansions, use `Run.expand`.
        """
        return self.run(graph).expand(graph, nodes, top=top)

    @uses_model
    def verify(self, graph: Graph, *, ablations: int = defaults.ABLATIONS, seed: int = 0) -> Verification:
        """Check the graph's sums against the model, and its effects and edges against real ablations.

        `ablations` is the size of each of three draws: active features, kept nodes, and sources of edges.
        """
        self._check_graph(graph)
        return verify(self._pass(graph.token_ids), data_of(graph), ablations, seed)

    @uses_model
    def qk(
        self,
        graph: Graph,
        head: str,
        query: int,
        key: int,
        *,
        versus: Versus = None,
        basis: SideBases = None,
        neurons: int = 0,
        of: Whose | None = None,
    ) -> TermMatrix:
        """As `Run.qk`, for any head and positions of the graph's prompt, stored or not."""
        return self.run(graph).qk(head, query, key, versus=versus, basis=basis, neurons=neurons, of=of)

    @uses_model
    def rivals(
        self,
        graph: Graph,
        head: str,
        query: int,
        key: int | None = None,
        *,
        top: int = 10,
        basis: SideBases = None,
    ) -> Competition:
        """As `Run.rivals`, on the graph's prompt."""
        return self.run(graph).rivals(head, query, key, top=top, basis=basis)

    @uses_model
    def together(
        self,
        graph: Graph,
        *,
        source: str | None = None,
        target: str | None = None,
        query: int | None = None,
        key: int | None = None,
        top: int = 8,
        similarity: float = SIMILARITY,
    ) -> HeadClusters:
        """As `Graph.together`, for any heads, stored or not."""
        ends = Ends(source, target, query, key)
        return together(data_of(graph), QKTerms(self._rerun(graph)), ends, top, similarity)

    @uses_model
    def compare(
        self, first: Graph, second: Graph, *, top: int = 10, second_tracer: Self | None = None
    ) -> Comparison:
        """As `Graph.compare`, with the attention and the terms that either file lacks.

        `second_tracer` runs the second graph, if that is of another revision of the model.
        """
        runs = self.run(first), (second_tracer or self).run(second)
        return compare([data_of(first), data_of(second)], [QKTerms(state_of(run)) for run in runs], top)

    @uses_model
    def profile(
        self,
        head: str,
        prompts: Prompts,
        *,
        min_attention: float = defaults.LEAST_ATTENTION,
        top: int = 10,
    ) -> HeadProfile:
        """One head over a list of prompts, or a file as `trace_prompts` reads. A bad one is passed over.

        It studies the queries that give some key, other than the sink, at least `min_attention`.
        """
        entries = entries_of(prompts, twin_column="")
        return profile(self._model.extent().head(head), entries, self._read, min_attention, top)

    @uses_model
    def partners(
        self,
        head: str,
        feature: str | Direction,
        *,
        side: Literal["query", "key"] = "query",
        distance: int = defaults.DISTANCE,
        top: int = 10,
        among: Direction | None = None,
    ) -> Partners:
        """From weights alone: the features that `feature`, on its `side` of a head, seeks and avoids most.

        `distance`, from key to query, matters only in a rotary model. `feature` may be a `Direction`.
        The partners are `among` those directions, or else features, or with no dictionaries the embeddings.
        """
        labeller = Labeller(self._features)
        return partners(self._model, self._attached, labeller, head, feature, side, distance, top, among)

    @uses_model
    def steer(
        self,
        graph: Graph,
        edits: Edits,
        *,
        side: Side | None = None,
        heads: Heads = "auto",
        source: str | None = None,
        target: str | None = None,
        query: int | None = None,
        key: int | None = None,
        follow: bool = False,
        scales: Iterable[float] = defaults.SCALES,
        freeze_others: bool = False,
        controls: int = defaults.CONTROLS,
        generate: int = 0,
        temperature: float = 0.0,
        seed: int = 0,
        use_cache: bool = True,
    ) -> Sweep:
        """Sweep edits to the graph's prompt over `scales`, beside `controls` runs of each kind of control.

        An edit is an `Edit`; or a name or a `Direction`, which is multiplied by each scale; or `"auto"`, for
        the components that draw the carrying heads to their key. On the query, key or value side only that
        input of `heads` changes; on the residual side the stream does.
        `heads="auto"` takes those that load on the edges from `source` to `target`, which are nodes or
        supernodes; or from position `key` to `query`; or else on those at the edited positions.
        `follow` also edits each feature's counterparts in those heads' other layers.
        `freeze_others` holds every other head's pattern at that of the clean pass.
        `generate` adds that many steered tokens to each run. `use_cache=False` makes them without a KV cache.
        """
        scales = checked_scales(scales, controls)
        sampling = Sampling(generate, temperature, seed, use_cache)
        sampling.check(self._model, data_of(graph).provenance.position + 1)
        state = self._rerun(graph)
        plan = Chooser(state, data_of(graph), Ends(source, target, query, key), follow).plan(
            edits, side, heads, freeze_others, generate > 0
        )
        return sweep(state, graph, plan, scales, controls, sampling)
