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
from attribution.models.loading import ModelSource, load_model
from attribution.models.model import Model
from attribution.run import Run
from attribution.steering.results import Side, Sweep
from attribution.steering.sweep import sweep
from dictionaries import Dictionaries
from dictionaries.manifest import read_manifest
from graphs import Graph, TermMatrix
from graphs.terms import Versus
from graphs.tokens import quote

_RERUN_TOLERANCE = 0.1  # loose enough for Pythia's rounding on another device


class Tracer:
    """Get one from `Tracer.load` or `Tracer.for_graph`. A model object given to it is never changed."""

    def __init__(self, model: Model, dictionaries: Dictionaries) -> None:
        dictionaries.check_model(model)
        self._model, self._dictionaries = model, dictionaries

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        dictionaries: str | os.PathLike[str],
        *,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> "Tracer":
        """Load a dictionary folder and the model that its manifest names.

        `model` is a hub name, a folder or a transformers model in its place, with the same weights.
        `device` is the first of CUDA, MPS and the CPU unless given, and `dtype` is float32 or float64.
        """
        manifest = read_manifest(Path(dictionaries))
        if model is None and not manifest.model.name:
            raise ValueError(f"{dictionaries} was trained on a model object with no name: pass it as model=")
        source = manifest.model.name if model is None else model
        loaded = load_model(source, tokenizer=tokenizer, device=device, dtype=dtype)
        return cls(loaded, Dictionaries.load(dictionaries, device=loaded.device, dtype=loaded.dtype))

    @classmethod
    def for_graph(
        cls,
        graph: Graph,
        *,
        dictionaries: str | os.PathLike[str] | None = None,
        model: ModelSource | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
    ) -> "Tracer":
        """Load what `graph` was traced with. `dictionaries` and `model` say where they have moved to."""
        made = graph.provenance
        if dictionaries is None and not Path(made.dictionaries).is_dir():
            raise FileNotFoundError(
                f"the graph's dictionaries are no longer at {made.dictionaries}: say where they are "
                "(--dictionaries)"
            )
        source = (made.model or None) if model is None else model
        dtype = made.dtype if isinstance(source, str | os.PathLike | None) else None
        tracer = cls.load(
            dictionaries or made.dictionaries, model=source, tokenizer=tokenizer, device=device, dtype=dtype
        )
        tracer._check_graph(graph)
        return tracer

    @property
    def dictionaries(self) -> Dictionaries:
        return self._dictionaries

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
        run = Activations(
            self._model, self._dictionaries, self._model.prompt_ids(prompt), differentiable=True
        )
        graph = trace(run, target, against, max_nodes, reading)
        for message in graph.provenance.warnings:
            warnings.warn(message, stacklevel=4)
        return graph

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, prompt: str | Sequence[int]) -> Run:
        """One forward pass, for its components, its unpruned edges and any number of QK terms."""
        return Run(Activations(self._model, self._dictionaries, self._model.prompt_ids(prompt)))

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
        stream does. `"auto"` takes the heads that carry the graph's edges at each node's layer and
        position. `freeze_others` holds every other head's pattern at that of the clean pass.
        """
        return sweep(self._rerun(graph), graph, nodes, side, heads, scales, freeze_others)

    def _rerun(self, graph: Graph) -> Activations:
        """The graph's forward pass again. Fingerprints cover weights; this finds a changed config."""
        self._check_graph(graph)
        run = Activations(self._model, self._dictionaries, graph.token_ids)
        for before in graph.predictions:
            now = float(run.probabilities[before.token_id])
            if not math.isclose(now, before.probability, rel_tol=_RERUN_TOLERANCE, abs_tol=1e-4):
                raise ValueError(
                    f"the model now gives {quote(before.token)} a probability of {now:.3g}, and the graph "
                    f"has {before.probability:.3g}: use the model as it was, or trace the prompt again"
                )
        return run

    def _check_graph(self, graph: Graph) -> None:
        theirs, ours = graph.provenance.dictionaries_fingerprint, self._dictionaries.manifest.fingerprint
        if theirs != ours:
            raise ValueError(
                f"the graph was traced with dictionaries {theirs}, and {self._dictionaries.path} holds "
                f"{ours}, whose features are others: use the graph's own, or trace the prompt again"
            )
