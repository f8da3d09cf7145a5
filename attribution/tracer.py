"""A model, with or without dictionaries: it traces prompts, expands scores and steers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from attribution import defaults, limits
from attribution.analysis.heads.partners import partners
from attribution.analysis.heads.profile import profile
from attribution.analysis.heads.results import HeadProfile, Partners
from attribution.analysis.steering.choosing import Chooser, Edits, Heads
from attribution.analysis.steering.generation import Sampling
from attribution.analysis.steering.sweep import checked_scales, sweep
from attribution.analysis.verification.results import Verification
from attribution.analysis.verification.verify import verify
from attribution.arguments import listed
from attribution.batch import Batch, TracedPrompt, target_of
from attribution.features import Features, Labeller
from attribution.fitted_features import features_of
from attribution.models.calls import uses_model
from attribution.models.loading import DeviceMap, ModelSource, load_model, named_model
from attribution.models.model import Model, Prompt
from attribution.models.torch_settings import own_settings
from attribution.neurons import Neurons
from attribution.prompt_files import Chat, Entry, Prompts, entries_of
from attribution.run import Run, traced
from attribution.targets import Reading, Target, Token
from attribution.tracing import memory
from attribution.tracing.origins import check_predictions, check_traced_with, dictionaries_of
from attribution.tracing.request import chosen_reading, make_request
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from attribution.tracing.trace import check_size
from dictionaries.attached import Attached, with_token_features
from dictionaries.corpus.sources import Paths, Sources
from dictionaries.features.scanning import scan
from graphs import Graph, TermMatrix
from graphs.graph import data_of
from graphs.io.atomic import check_writable
from graphs.qk.comparison import Comparison, compare
from graphs.qk.ends import Ends
from graphs.qk.rivals import Competition
from graphs.qk.sources import QKBasis
from graphs.qk.together import SIMILARITY, HeadClusters, together
from graphs.schema.sweeps import Side, Sweep
from graphs.schema.terms import Versus

if TYPE_CHECKING:  # these import sae_lens, which takes seconds and which a model alone does not need
    from dictionaries.collection import Dictionaries, Source
    from dictionaries.evaluation import Evaluation


class Tracer:
    """Get one from `Tracer.load` or `Tracer.for_graph`. A model object given to it is never changed."""

    def __init__(
        self,
        model: Model,
        dictionaries: "Dictionaries | None",
        memory_gb: float | None = None,
        token_features: bool = False,
        allow_other_weights: bool = False,
    ) -> None:
        self._model = model
        self._dictionaries = dictionaries
        self._memory_gb = memory_gb
        self._neurons = Neurons(model)
        self._attached: Attached | None = None
        if dictionaries is not None:
            from dictionaries.collection import attach

            self._attached = attach(dictionaries, model, model.dtype, allow_other_weights)
        if token_features:
            self._attached = with_token_features(self._attached, model)
        self._features = self._neurons if self._attached is None else features_of(self._attached)

    @classmethod
    @own_settings()
    @torch.inference_mode(False)
    def load(
        cls,
        dictionaries: "Source | None" = None,
        *,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: DeviceMap = None,
        memory_gb: float | None = None,
        token_features: bool = False,
        allow_other_weights: bool = False,
    ) -> "Tracer":
        """Load a model alone, to trace its heads and neurons, or dictionaries and the model that they name.

        `dictionaries` is a folder that `train`, sae_lens or sparsify wrote, the name of a sae_lens release
        (`RELEASE:PATTERN` for some of its ids), or one or more sae_lens SAEs, which are copied.
        `model` is a hub name, a folder or a transformers model. With dictionaries it must have the weights
        that they were trained on, unless `allow_other_weights` says that it is, say, a fine-tuned one.
        `device` is the first of CUDA, MPS and the CPU unless it, or accelerate's `device_map`, is given.
        `dtype` is that of the weights. In bfloat16 or float16 the engine upcasts them a layer at a time.
        `memory_gb` is what one prompt may take besides the weights; by default, all that is free.
        `token_features` fits directions for each token and position to what the dictionaries miss, or with
        no dictionaries to the residuals. Dictionaries that were trained with token features always use them.
        """
        memory.check_memory_gb(memory_gb)
        found = None
        if dictionaries is not None:
            from dictionaries.collection import Dictionaries

            found = Dictionaries.load(dictionaries)
            model = named_model(found.model_name, found.source) if model is None else model
        if model is None:
            raise ValueError("there is nothing to load: give a model (--model), dictionaries, or both")
        loaded = load_model(model, tokenizer=tokenizer, device=device, dtype=dtype, device_map=device_map)
        return cls(loaded, found, memory_gb, token_features, allow_other_weights)

    @classmethod
    def for_graph(
        cls,
        graph: Graph,
        *,
        dictionaries: "Source | None" = None,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        device_map: DeviceMap = None,
        memory_gb: float | None = None,
    ) -> "Tracer":
        """Load what `graph` was traced with. `dictionaries` and `model` say where they have moved to."""
        made = data_of(graph).provenance
        dictionaries = dictionaries_of(made) if dictionaries is None else dictionaries
        source = (made.model or None) if model is None else model
        if source is None and dictionaries is None:
            raise ValueError("the graph was traced on a model object: pass it again as model=")
        dtype = made.weights_dtype if isinstance(source, str | os.PathLike | None) else None
        tracer = cls.load(
            dictionaries,
            model=source,
            tokenizer=tokenizer,
            device=device,
            dtype=dtype,
            device_map=device_map,
            memory_gb=memory_gb,
            token_features=made.token_features == "fitted",
            allow_other_weights=made.other_weights,
        )
        tracer._check_graph(graph)
        return tracer

    @property
    def dictionaries(self) -> "Dictionaries | None":
        return self._dictionaries

    @property
    def features(self) -> Features:
        """The dictionaries' features, or with no dictionaries the model's neurons."""
        return self._features

    @uses_model
    def evaluate(
        self,
        *,
        text: Paths = (),
        dataset: str | os.PathLike[str] | None = None,
        split: str = "train",
        text_field: str = "text",
        tokens: int | None = None,
        loss_tokens: int = defaults.LOSS_TOKENS,
    ) -> "Evaluation":
        """Each layer's quality on at most `tokens` tokens, and its spliced loss on the first `loss_tokens`.

        Without `text` or `dataset`, that is the text held out in training, or else the model's own samples.
        By default all of the held-out text is used, and 25,000 tokens of any other.
        """
        from dictionaries.evaluation import evaluate

        return evaluate(
            self._with_dictionaries("evaluating"),
            Sources.of(text, dataset, split, text_field),
            tokens,
            loss_tokens,
        )

    @uses_model
    def scan_features(
        self,
        *,
        text: Paths = (),
        dataset: str | os.PathLike[str] | None = None,
        split: str = "train",
        text_field: str = "text",
        tokens: int = defaults.SCAN_TOKENS,
    ) -> None:
        """Find and keep examples for published SAEs, or for the neurons, in that text or the model's own.

        Dictionaries that were trained before labels had tests get tested labels, and keep their examples.
        """
        sources = Sources.of(text, dataset, split, text_field)
        if (attached := self._attached) is None:
            self._neurons.scan(sources, tokens)
            return
        if attached.kind == "tokens":
            raise ValueError("token features need no examples: leave them out to scan the model's neurons")
        if attached.manifest is not None and attached.features.has_tested_labels:
            raise ValueError(
                f"{attached.source} has had its examples since it was trained: only published SAEs "
                "are scanned"
            )
        scan(self._model, attached.layers, attached.features, attached.length, sources, tokens)
        self._features = features_of(attached)

    @uses_model
    def trace(
        self,
        prompt: Prompt,
        *,
        target: Target = None,
        against: Token | None = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading | None = None,
    ) -> Graph:
        """The attribution graph of `prompt`: text, token ids, or a chat's messages.

        `target` is one or more next tokens, as text or ids; by default the likeliest. Each logit is taken
        less that of `against`, or less the mean, at `position`, by default the last. A dict gives each token
        a weight in their sum. The target may instead be the name
        of a node that has inputs, a `Direction` or an `AttentionScore`.
        `max_nodes=None` keeps every node that has a path to the target.
        `reading` says what a node's edges add up to. By default that is its `effect` with no dictionaries,
        and its `decoder` dotted with the residual with them. With `encoder` it is a feature's pre-activation.
        """
        ids = self._model.prompt_ids(prompt)
        request = make_request(
            self._model, self._attached, ids, target, against, position, max_nodes, reading
        )
        check_size(self._model, self._attached, request, self._budget(ids))
        return traced(self.run(ids), request)

    @uses_model
    def trace_prompts(
        self,
        prompts: Prompts,
        out: str | os.PathLike[str],
        *,
        target: Target = None,
        against: Token | None = None,
        position: int | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        overwrite: bool = False,
    ) -> list[TracedPrompt]:
        """Save a graph in the folder `out` for each prompt of a list, a text file or a table.

        A graph that is already there is reused, and a bad line is reported and passed over. Under torchrun
        the processes share the lines. A line's own target takes the place of `target` and `against`.
        With `chat`, `system` or `prefill`, each text is a user's message.
        """
        chosen_reading(reading, self._attached)
        check_writable(Path(out) / "graph.h5")
        is_chat = chat or system is not None or prefill is not None
        entries = entries_of(prompts, Chat(system, prefill) if is_chat else None)
        if isinstance(target, Iterator):  # every prompt needs it
            target = listed(target, "targets", limits.TARGETS)

        def prepare(entry: Entry) -> tuple[str, Callable[[], Graph]]:
            asked = target_of(entry, target, against, position)
            asked.update(max_nodes=max_nodes, reading=reading)
            request = make_request(self._model, self._attached, self._model.prompt_ids(entry.prompt), **asked)
            work = partial(self.trace, request.token_ids, **asked)
            return request.digest(self._model, self._attached), work

        return Batch(Path(out), prepare, self._rerun, self._model, overwrite).trace(entries)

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
        basis: QKBasis = None,
        neurons: int = 0,
    ) -> TermMatrix:
        """As `Run.qk`, for any head and positions of the graph's prompt, stored or not."""
        return self.run(graph).qk(head, query, key, versus=versus, basis=basis, neurons=neurons)

    @uses_model
    def rivals(
        self,
        graph: Graph,
        head: str,
        query: int,
        key: int | None = None,
        *,
        top: int = 10,
        basis: QKBasis = None,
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
    def compare(self, first: Graph, second: Graph, *, top: int = 10) -> Comparison:
        """As `Graph.compare`, with the attention and the terms that either file lacks."""
        both = first, second
        return compare(
            [data_of(graph) for graph in both], [QKTerms(self._rerun(graph)) for graph in both], top
        )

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
        return profile(self._model.extent(1).head(head), entries_of(prompts), self._read, min_attention, top)

    @uses_model
    def partners(
        self,
        head: str,
        feature: str,
        *,
        side: Literal["query", "key"] = "query",
        distance: int = defaults.DISTANCE,
        top: int = 10,
    ) -> Partners:
        """From weights alone: the features that `feature`, on its `side` of a head, seeks and avoids most.

        `distance`, from key to query, matters only in a rotary model.
        """
        attached = self._with_dictionaries("listing partners")
        return partners(self._model, attached, Labeller(self._features), head, feature, side, distance, top)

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
        """Sweep edits to the graph's prompt over `scales`, beside `controls` runs with random directions.

        An edit is an `Edit`; or a name, which is multiplied by each scale; or `"auto"`, for the components
        that draw the carrying heads to their key. On the query, key or value side only that input of `heads`
        changes; on the residual side the stream does.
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

    def _with_dictionaries(self, doing: str) -> Attached:
        if self._attached is None:
            raise ValueError(
                f"{doing} needs dictionaries, and this tracer has only a model: load some with it"
            )
        return self._attached

    def _read(self, prompt: Prompt) -> PromptState:
        return self._pass(self._model.prompt_ids(prompt))

    def _budget(self, token_ids: Sequence[int]) -> memory.Budget:
        return memory.plan(self._model, self._attached, len(token_ids), self._memory_gb)

    def _pass(self, token_ids: Sequence[int]) -> PromptState:
        budget = self._budget(token_ids)
        return PromptState.of(self._model, self._attached, self._features, self._neurons, token_ids, budget)

    def _rerun(self, graph: Graph) -> PromptState:
        """Runs the graph's prompt again, on the model and the dictionaries that it was traced with."""
        self._check_graph(graph)
        state = self._pass(graph.token_ids)
        check_predictions(graph, state)
        return state

    def _check_graph(self, graph: Graph) -> None:
        check_traced_with(data_of(graph).provenance, self._model, self._attached)
