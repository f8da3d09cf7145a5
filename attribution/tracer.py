"""A model with its dictionaries: it traces prompts, expands scores and steers."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from attribution import defaults
from attribution.engine.activations import Activations
from attribution.engine.edges import Reading
from attribution.engine.targets import Token
from attribution.engine.tracing import trace
from attribution.features import Features
from attribution.models.loading import ModelSource, load_model, named_model
from attribution.models.model import Model
from attribution.run import Run
from attribution.steering.results import Side, Sweep
from attribution.steering.sweep import sweep
from dictionaries.collection import Dictionaries, Source, attach
from dictionaries.corpus.sources import Paths, Sources
from dictionaries.evaluation import Evaluation, evaluate
from dictionaries.features.scanning import scan
from dictionaries.published.loading import is_release
from graphs import Graph, TermMatrix
from graphs.terms import Versus
from graphs.tokens import quote

_RERUN_TOLERANCE = 0.1  # loose enough for Pythia's rounding on another device


class Tracer:
    """Get one from `Tracer.load` or `Tracer.for_graph`. A model object given to it is never changed."""

    def __init__(self, model: Model, dictionaries: Dictionaries) -> None:
        self._model, self._dictionaries = model, dictionaries
        self._attached = attach(dictionaries, model, model.dtype)
        self._features = Features(self._attached.features)

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        dictionaries: Source,
        *,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> "Tracer":
        """Load dictionaries and the model that they name.

        `dictionaries` is a folder that `train`, sae_lens or sparsify wrote, the name of a sae_lens release
        (`RELEASE:PATTERN` for some of its ids), or one or more sae_lens SAEs, which are copied.
        `model` is a hub name, a folder or a transformers model in its place, with the same weights.
        `device` is the first of CUDA, MPS and the CPU unless given, and `dtype` is float32 or float64.
        """
        found = Dictionaries.load(dictionaries)
        source = named_model(found.model_name, found.source) if model is None else model
        return cls(load_model(source, tokenizer=tokenizer, device=device, dtype=dtype), found)

    @classmethod
    def for_graph(
        cls,
        graph: Graph,
        *,
        dictionaries: "Source | None" = None,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
    ) -> "Tracer":
        """Load what `graph` was traced with. `dictionaries` and `model` say where they have moved to."""
        made = graph.provenance
        if dictionaries is None and not made.dictionaries:
            raise ValueError("the graph was traced with SAE objects: pass them again as dictionaries=")
        if (
            dictionaries is None
            and not Path(made.dictionaries).is_dir()
            and not is_release(made.dictionaries)
        ):
            raise FileNotFoundError(
                f"the graph's dictionaries are no longer at {made.dictionaries}: say where they are "
                "(--dictionaries)"
            )
        source = (made.model or None) if model is None else model
        dtype = made.dtype if isinstance(source, str | os.PathLike | None) else None
        tracer = cls.load(
            made.dictionaries if dictionaries is None else dictionaries,
            model=source,
            tokenizer=tokenizer,
            device=device,
            dtype=dtype,
        )
        tracer._check_graph(graph)
        return tracer

    @property
    def dictionaries(self) -> Dictionaries:
        return self._dictionaries

    @property
    def features(self) -> Features:
        return self._features

    def evaluate(
        self,
        *,
        text: Paths = (),
        dataset: str | os.PathLike[str] | None = None,
        split: str = "train",
        text_field: str = "text",
        tokens: int | None = None,
        loss_tokens: int = defaults.LOSS_TOKENS,
    ) -> Evaluation:
        """Each layer's quality on at most `tokens` tokens, and its spliced loss on the first `loss_tokens`.

        Without `text` or `dataset`, that is the text held out in training, or else the model's own samples.
        By default all of the held-out text is used, and 25,000 tokens of any other.
        """
        return evaluate(self._attached, Sources.of(text, dataset, split, text_field), tokens, loss_tokens)

    def scan_features(
        self,
        *,
        text: Paths = (),
        dataset: str | os.PathLike[str] | None = None,
        split: str = "train",
        text_field: str = "text",
        tokens: int = defaults.SCAN_TOKENS,
    ) -> None:
        """Find examples and labels for published SAEs, in that text or the model's own, and keep them."""
        scan(self._attached, Sources.of(text, dataset, split, text_field), tokens)
        self._features = Features(self._attached.features)

    @torch.inference_mode(False)
    @torch.no_grad()
    def trace(
        self,
        prompt: str | Sequence[int],
        *,
        target: Token | Sequence[Token] | None = None,
        against: Token | None = None,
        max_nodes: int | None = defaults.MAX_NODES,
        reading: Reading = "decoder",
    ) -> Graph:
        """The attribution graph of the token after `prompt`, which is text or token ids.

        `target` is one or more tokens, as text or ids; by default the likeliest. Each logit is taken
        less that of `against`, or less the mean. `max_nodes=None` keeps every node that reaches a logit.
        With `reading="encoder"`, a feature's edges add up to its pre-activation.
        """
        run = self._pass(self._model.prompt_ids(prompt), differentiable=True)
        graph = trace(run, target, against, max_nodes, reading)
        for message in graph.provenance.warnings:
            warnings.warn(message, stacklevel=4)
        return graph

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, prompt: str | Sequence[int]) -> Run:
        """One forward pass, for its components, its unpruned edges and any number of QK terms."""
        return Run(self._pass(self._model.prompt_ids(prompt)))

    def qk(self, graph: Graph, head: str, query: int, key: int, *, versus: Versus = None) -> TermMatrix:
        """As `Graph.qk`, for any head and positions of the graph's prompt, stored or not."""
        return Run(self._rerun(graph)).qk(head, query, key, versus=versus)

    @torch.no_grad()
    def steer(
        self,
        graph: Graph,
        nodes: str | Sequence[str],
        *,
        side: Side,
        heads: str | Sequence[str] = "auto",
        scales: Iterable[float] = defaults.SCALES,
        freeze_others: bool = False,
    ) -> Sweep:
        """Scale components of the graph's prompt, in it or pruned from it, beside a random control.

        On the query, key or value side only that input of `heads` changes; on the residual side the
        stream does. `"auto"` takes the heads that read each node and carry the graph's edges at its
        position. `freeze_others` holds every other head's pattern at that of the clean pass.
        """
        return sweep(self._rerun(graph), graph, nodes, side, heads, scales, freeze_others)

    def _pass(self, token_ids: Sequence[int], differentiable: bool = False) -> Activations:
        return Activations(self._model, self._attached, self._features, token_ids, differentiable)

    def _rerun(self, graph: Graph) -> Activations:
        """The graph's forward pass again. Fingerprints cover weights; this finds a changed config."""
        self._check_graph(graph)
        run = self._pass(graph.token_ids)
        for before in graph.predictions:
            now = float(run.probabilities[before.token_id])
            if not math.isclose(now, before.probability, rel_tol=_RERUN_TOLERANCE, abs_tol=1e-4):
                raise ValueError(
                    f"the model now gives {quote(before.token)} a probability of {now:.3g}, and the graph "
                    f"has {before.probability:.3g}: use the model as it was, or trace the prompt again"
                )
        return run

    def _check_graph(self, graph: Graph) -> None:
        theirs, ours = graph.provenance.dictionaries_fingerprint, self._dictionaries.fingerprint
        if theirs != ours:
            raise ValueError(
                f"the graph was traced with dictionaries {theirs}, and these are {ours}, whose features are "
                "others: use the graph's own, or trace the prompt again"
            )
