"""How well the dictionaries suit one prompt, and what a reader must be warned of.

A graph adds up whatever a dictionary reads, because the error takes the rest. So only these figures can show
that a dictionary was given the wrong input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import torch

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.sublayer_writes import SplitWrites, sublayer_pass
from dictionaries.attached import Attached
from dictionaries.dictionary import Dictionary, sink_sized, visible
from dictionaries.sites import INPUTS, Site
from graphs.schema.kinds import TOKEN_FEATURES, Kind
from graphs.schema.tables import SublayerFit

_ERROR_RATIO = 2.5
_L0_RATIO = 2.0
_LEAST_EXPLAINED = 0.3  # for published SAEs, which have no held-out figure to be compared with
_PLAUSIBLE = 0.1  # the least variance explained, for the median dictionary of a kind of sublayer
_WORSE_THAN_NONE = -0.5  # and for any one
_CLEARLY_BETTER = 0.1
_LEAST_TOKENS = 4  # that give a sublayer's output a variance of its own
_HOOKS = {"stream": "hook_resid_mid", "normalised": "ln2.hook_normalized", "normed": "mlp.hook_in"}


@dataclass(frozen=True)
class Fit:
    """These fields of a graph's `Provenance`. They are empty where there are no dictionaries."""

    focus: list[str] = field(default_factory=list)
    focused_share: float = 0.0
    undecomposed: list[int] = field(default_factory=list)
    variance_explained: list[float | None] = field(default_factory=list)
    added_to_older: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    by_token_features: list[float] = field(default_factory=list)
    sublayers: list[SublayerFit] = field(default_factory=list)


def measure(basis: Basis, dictionaries: Attached) -> Fit:
    focus = [] if dictionaries.manifest is None else list(dictionaries.manifest.corpus.focus)
    focused = {token for prompt in focus for token in dictionaries.model.encode(prompt)}
    tokens = basis.forward.tokens[basis.forward.first_position :].tolist()
    prompt = _Prompt(basis, dictionaries)
    general = Fit(focus, sum(token in focused for token in tokens) / len(tokens), warnings=[*prompt.doubts()])
    if len(basis.forward.span) == 1:  # no dictionary describes position 0
        return general
    if isinstance(basis, TranscoderBasis):
        rows = [prompt.of_sublayer(basis.splits, dictionary) for dictionary in dictionaries.sublayers]
        return replace(general, sublayers=rows, warnings=[*general.warnings, *prompt.sublayer_faults(rows)])
    layers = range(1, dictionaries.model.n_layers + 1)
    is_crosscoder = dictionaries.kind == "crosscoder"
    explained = list(map(prompt.variance_explained, layers))
    return replace(
        general,
        undecomposed=[layer for layer in layers if layer not in dictionaries.decomposed],
        variance_explained=explained,
        added_to_older=[prompt.added_to_older(layer) for layer in layers[:-1] if is_crosscoder],
        warnings=[*general.warnings, *prompt.layer_faults(explained)],
        by_token_features=[prompt.by_token_features(layer) for layer in layers if dictionaries.tokens],
    )


class _Prompt:
    """A prompt hardly has a mean, so an error is set against held-out text's variance if that is known."""

    def __init__(self, basis: Basis, dictionaries: Attached) -> None:
        self._basis = basis
        self._forward = forward = basis.forward
        self._dictionaries = dictionaries
        self._manifest = manifest = dictionaries.manifest
        self._held_out = {row.output: row for row in manifest.quality} if manifest else {}
        # The positions after the sink, less any as long as one, which would be most of the variance.
        self._usual = forward.positions[1:]
        if len(self._usual):
            self._usual = self._usual[~sink_sized(x[1:] for x in forward.residuals)]

    def doubts(self) -> Iterator[str]:
        """Those that need no figure."""
        dictionaries, forward = self._dictionaries, self._forward
        length = len(forward.span)
        if dictionaries.match.warning:
            yield dictionaries.match.warning
        has_bos = forward.first_position or forward.tokens[0] == dictionaries.model.bos
        if self._manifest is not None and self._manifest.corpus.starts_with_bos and not has_bos:
            yield (
                "the dictionaries were trained on text that starts with BOS, and this prompt has none: "
                "expect larger errors in its first positions, or put one first (--bos)"
            )
        if dictionaries.context is not None and length > dictionaries.context:
            yield (
                f"the prompt has {length} tokens, and the dictionaries were trained on contexts of "
                f"{dictionaries.context}: expect larger errors after that, or train with a longer context"
            )
        sinks = sorted(set(range(1, length)) - set(self._usual.tolist()))
        if sinks and self._manifest is None and dictionaries.members:
            yield (
                f"the residual is as long as a sink's at position {', '.join(map(str, sinks[:10]))}, and "
                "published dictionaries may never have been trained on such: do not read their features there"
            )

    def _remedy(self, what: str, if_trained: str) -> str:
        check = f"check with `qktrace evaluate` that {what} suit this model and this text"
        return check if self._manifest is None else if_trained

    # Dictionaries of the residual stream.

    def variance_explained(self, layer: int) -> float | None:
        if layer not in self._dictionaries.decomposed or (variance := self._variance(layer)) <= 0:
            return None
        return 1 - self._mean_square(layer, [Kind.ERROR]) / variance

    def by_token_features(self, layer: int) -> float:
        """By how much they lower the squared error, in their place before or after the dictionary."""
        left = [Kind.ERROR, Kind.FEATURE] if self._dictionaries.token_features == "trained" else [Kind.ERROR]
        variance = self._variance(layer)
        before = variance if Kind.FEATURE in left else self._mean_square(layer, [*left, *TOKEN_FEATURES])
        return (before - self._mean_square(layer, left)) / variance if variance > 0 else 0.0

    def added_to_older(self, layer: int) -> float:
        """The share of what a block writes that a crosscoder puts down to older features.

        A feature is a target only where it is born, so that part is in no edge. It is a projection: with the
        shares of the new features and of the change in the error, it adds up to 1.
        """
        forward = self._forward
        n = len(forward.span)
        below, above = map(self._basis.components, (2 * layer, 2 * layer + 2))
        older, biases = (
            above[(above.kind == kind) & mask].total(n) - below[below.kind == kind].total(n)
            for kind, mask in ((Kind.FEATURE, ~above.is_new), (Kind.BIAS, above.is_new))
        )
        written = (forward.centre(forward.residuals[layer + 1] - forward.residuals[layer]) - biases)[1:]
        return float((older[1:] * written).sum() / written.square().sum())

    def layer_faults(self, explained: Sequence[float | None]) -> Iterator[str]:
        layers = self._dictionaries.layers
        poor, unusual = [], []
        for layer, here in enumerate(explained, 1):
            if here is not None and (held_out := self._held_out.get(Site.residual(layer))):
                if 1 - here > _ERROR_RATIO * (1 - held_out.variance_explained):
                    poor.append(f"{here:.2f} against {held_out.variance_explained:.2f} in layer {layer}")
            elif here is not None and layer in layers and here < _LEAST_EXPLAINED:
                poor.append(f"{here:.2f} in layer {layer}")
            if layer in layers and (usual := layers[layer].l0):
                table = self._basis.components(2 * layer)
                l0 = self._mean_count(table.position[table.kind == Kind.FEATURE])
                if not usual / _L0_RATIO <= l0 <= usual * _L0_RATIO:
                    unusual.append(f"{l0:.1f} against {usual:.1f} in layer {layer}")
        remedy = self._remedy("the SAEs", "train on text like it, or with it as a focus")
        for what, found in (("variance explained", poor), ("the number of active features", unusual)):
            if found:
                more = f", and {len(found) - 1} more" if len(found) > 1 else ""
                yield f"on this prompt {what} is far from what is usual ({found[0]}{more}): {remedy}"

    def _variance(self, layer: int) -> float:
        if held_out := self._held_out.get(Site.residual(layer)):
            return held_out.variance
        x = self._forward.centre(self._forward.residuals[layer][self._usual])
        tokens = None if layer in self._dictionaries.layers else self._dictionaries.tokens
        mean = x.mean(0) if tokens is None else tokens.calibration.bias[layer - 1]
        return float((x - mean).square().sum(1).mean())

    def _mean_square(self, layer: int, kinds: Sequence[Kind]) -> float:
        """Of the sum of a layer's components of these kinds."""
        components = self._basis.components(2 * layer)
        total = components[components.is_among(kinds)].total(len(self._forward.span))
        return float(total[self._usual].square().sum(1).mean())

    def _mean_count(self, positions: torch.Tensor) -> float:
        return int(torch.isin(positions, self._usual).sum()) / len(self._usual)

    # Dictionaries of sublayers.

    def of_sublayer(self, splits: SplitWrites, dictionary: Dictionary) -> SublayerFit:
        split = splits[dictionary.sublayer.depth].split
        site, centred = dictionary.output, self._dictionaries.model.centred
        if held_out := self._held_out.get(site):
            variance = held_out.variance
        else:
            output = visible(site, centred, sublayer_pass(self._forward, site.sublayer).value(site.place))
            variance = float(output[self._usual].var(0).sum()) if len(self._usual) >= _LEAST_TOKENS else 0.0
        error = float(visible(site, centred, split.error[self._usual - 1]).square().sum(1).mean())
        explained = 1 - error / variance if variance > 0 else None
        l0 = self._mean_count(split.fired[0] + 1)
        return SublayerFit(*site.sublayer, dictionary.description, dictionary.reads, explained, l0)

    def sublayer_faults(self, rows: Sequence[SublayerFit]) -> Iterator[str]:
        for kind in ("attention", "mlp"):
            fits = [row for row in rows if row.sublayer == kind and row.variance_explained is not None]
            if not fits:
                continue
            worst = min(fits, key=lambda row: _median([row]))
            explains = f"the median {fits[0].dictionary} explains {_median(fits):.2f}"
            is_faulty = _median(fits) < _PLAUSIBLE or _median([worst]) < _WORSE_THAN_NONE
            if is_faulty and _median(fits) >= _PLAUSIBLE:
                explains = f"the {worst.dictionary} of block {worst.layer} explains {_median([worst]):.2f}"
            # In a LayerNorm model, TransformerLens's `hook_normalized` is after any gain not folded away.
            is_in_doubt = is_faulty or (self._dictionaries.model.centred and fits[0].reads == "normalised")
            is_movable = kind == "mlp" and self._manifest is None
            better = self._better_input(_median(fits)) if is_in_doubt and is_movable else ""
            if is_faulty:
                remedy = better or self._remedy("they", "train on more text, or on text like it")
                doubt = "so little that its features may mean nothing"
                yield f"on this prompt {explains} of the variance, {doubt}: {remedy}"
            elif better:
                yield f"on this prompt {explains} of the variance: {better}"

    def _better_input(self, now: float) -> str:
        """Tries transcoders on the MLP's other inputs, and says which they seem to have been trained on."""
        mlps = [one for one in self._dictionaries.sublayers if one.sublayer.kind == "mlp"]
        if any(one.reads not in INPUTS for one in mlps):
            return ""
        found = {}
        for place in (place for place in INPUTS if place != mlps[0].reads):
            moved = [replace(one, reads=place) for one in mlps]
            splits = SplitWrites(self._forward, moved)
            found[place] = _median([self.of_sublayer(splits, one) for one in moved])
        best = max(found, key=found.__getitem__)
        if found[best] < max(now, 0) + _CLEARLY_BETTER:
            return ""
        return (
            f"they read the stream {INPUTS[mlps[0].reads]}, and would explain {found[best]:.2f} "
            f"{INPUTS[best]}. If they were trained so, name {_HOOKS[best]} as their input hook"
        )


def _median(rows: Sequence[SublayerFit]) -> float:
    return median(row.variance_explained or 0.0 for row in rows)
