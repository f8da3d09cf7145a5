"""Loading a model with any dictionaries, and running a prompt on the two."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch

from attribution.features.cards import Features
from attribution.features.neurons import Neurons
from attribution.features.token_cards import features_of
from attribution.inputs import defaults
from attribution.models.devices import choose_dtype
from attribution.models.guard import uses_model
from attribution.models.loading import DeviceMap, ModelSource, chosen_model, host_of, load_model
from attribution.models.model import Model, Prompt
from attribution.models.out_of_memory import noting_remedy
from attribution.models.torch_settings import own_settings
from attribution.tracing import memory
from attribution.tracing.provenance import check_predictions, check_traced_with, dictionaries_of
from attribution.tracing.state import PromptState
from dictionaries.attached import Attached, with_token_features
from dictionaries.corpus.sources import Paths, Sources
from dictionaries.features.description import scan
from graphs import Graph
from graphs.graph import data_of

if TYPE_CHECKING:  # these import sae_lens, which takes seconds and which a model alone does not need
    from dictionaries.collection import Dictionaries, Source
    from dictionaries.evaluation import Evaluation


class TracerBase:
    """The part of a `Tracer` that loads and holds the model and the dictionaries."""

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

            self._attached = attach(dictionaries, model, allow_other_weights)
        if token_features:
            self._attached = with_token_features(self._attached, model)
        self._features = self._neurons if self._attached is None else features_of(self._attached)

    @classmethod
    @own_settings()
    @noting_remedy()
    @torch.inference_mode(False)
    def load(
        cls,
        dictionaries: "Source | None" = None,
        *,
        model: ModelSource | None = None,
        revision: str | None = None,
        tokenizer: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: DeviceMap = None,
        memory_gb: float | None = None,
        token_features: bool = False,
        allow_other_weights: bool = False,
        dictionaries_dtype: str | torch.dtype | None = None,
        bos: bool | None = None,
    ) -> Self:
        """Load a model alone, to trace its heads and neurons, or dictionaries and the model that they name.

        `dictionaries` is a folder that `train`, sae_lens, sparsify or circuit-tracer wrote, such a folder on
        the hub, the name of a sae_lens release, or one or more sae_lens SAEs, which are copied.
        `NAME:PATTERN` chooses among a source's SAEs, and `NAME+NAME` uses two published sets together.
        `model` is a hub name, a folder or a transformers model. With dictionaries it must have the weights
        that they were trained on, unless `allow_other_weights` says that it is, say, a fine-tuned one.
        `revision` is its branch, tag or commit on the hub, such as Pythia's `step1000`.
        `chat_template_kwargs`, such as `{"enable_thinking": False}`, go to the template of every chat.
        `device` is the first of CUDA, MPS and the CPU unless it, or accelerate's `device_map`, is given.
        Under torchrun each process takes its own GPU.
        `dtype` is that of the weights. The engine works in float32 on bfloat16 or float16 ones. Published
        dictionaries that are given by name are then held in it too, unless `dictionaries_dtype` names
        another precision.
        `memory_gb` is what one prompt may take besides the weights; by default, all that is free.
        `token_features` fits directions for each token and position to what the dictionaries miss, or with
        no dictionaries to the residuals. Dictionaries that were trained with token features always use them.
        `bos` starts every prompt with BOS, or none. By default token ids are used as they are, a chat as its
        template writes it, and text as the tokenizer encodes it, after the separator in GPT-2 and GPT-NeoX.
        """
        memory.check_memory_gb(memory_gb)
        found = None
        if dictionaries is not None:
            from dictionaries.collection import load_for

            asked = dictionaries_dtype
            if asked is None and isinstance(dictionaries, str | os.PathLike):  # objects are used as they are
                asked = dtype or getattr(model, "dtype", None)
            held_in = None if asked is None else choose_dtype(asked, torch.device("cpu"))
            host = partial(host_of, model, revision, str(dictionaries), device, dtype, device_map)
            found = load_for(dictionaries, held_in, host)
            model, revision = chosen_model(model, revision, found._model, found.source)
        if model is None:
            raise ValueError("there is nothing to load: give a model (--model), dictionaries, or both")
        loaded = load_model(
            model,
            revision=revision,
            tokenizer=tokenizer,
            chat_template_kwargs=chat_template_kwargs,
            device=device,
            dtype=dtype,
            device_map=device_map,
            bos=bos,
        )
        return cls(loaded, found, memory_gb, token_features, allow_other_weights)

    @classmethod
    def for_graph(
        cls,
        graph: Graph,
        *,
        dictionaries: "Source | None" = None,
        model: ModelSource | None = None,
        revision: str | None = None,
        tokenizer: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        device_map: DeviceMap = None,
        memory_gb: float | None = None,
    ) -> Self:
        """Load what `graph` was traced with. `dictionaries` and `model` say where they have moved to."""
        provenance = data_of(graph).provenance
        dictionaries = dictionaries_of(provenance) if dictionaries is None else dictionaries
        source = (provenance.model or None) if model is None else model
        if model is None:
            revision = revision or provenance.model_revision or None
        if source is None and dictionaries is None:
            raise ValueError("the graph was traced on a model object: pass it again as model=")
        dtype = provenance.weights_dtype if isinstance(source, str | os.PathLike | None) else None
        tracer = cls.load(
            dictionaries,
            model=source,
            revision=revision,
            tokenizer=tokenizer,
            chat_template_kwargs=chat_template_kwargs,
            device=device,
            dtype=dtype,
            device_map=device_map,
            memory_gb=memory_gb,
            token_features=provenance.token_features == "fitted",
            allow_other_weights=provenance.other_weights,
            dictionaries_dtype=provenance.dictionaries_dtype,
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

        sources = Sources.of(text, dataset, split, text_field)
        return evaluate(self._with_dictionaries("evaluating"), sources, tokens, loss_tokens)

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
        scan(self._model, attached.members, attached.features, attached.length, sources, tokens)
        self._features = features_of(attached)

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

    def _pass(self, token_ids: Sequence[int], streams: Sequence[torch.Tensor] = ()) -> PromptState:
        budget = self._budget(token_ids)
        return PromptState.of(
            self._model, self._attached, self._features, self._neurons, token_ids, budget, streams
        )

    def _rerun(self, graph: Graph) -> PromptState:
        """Runs the graph's prompt again, on the model and the dictionaries that it was traced with."""
        self._check_graph(graph)
        state = self._pass(graph.token_ids)
        check_predictions(graph, state.forward)
        return state

    def _check_graph(self, graph: Graph) -> None:
        check_traced_with(data_of(graph).provenance, self._model, self._attached)
