"""How well the dictionaries suit one prompt, and what a reader must be warned of."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.tracing import sublayer_fit
from attribution.tracing.sublayer_fit import usual_positions
from dictionaries.attached import Attached
from graphs.schema.kinds import TOKEN_FEATURES, Kind
from graphs.schema.tables import SublayerFit

_ERROR_RATIO = 2.5
_L0_RATIO = 2.0
_LEAST_EXPLAINED = 0.3  # for published SAEs, which have no held-out figure to be compared with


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
    layers = range(1, dictionaries.model.n_layers + 1)
    focus = [] if dictionaries.manifest is None else list(dictionaries.manifest.corpus.focus)
    focused = {token for prompt in focus for token in dictionaries.model.encode(prompt)}
    tokens = basis.forward.tokens[basis.forward.first_position :].tolist()
    share = sum(token in focused for token in tokens) / len(tokens)
    general = Fit(focus, share, warnings=_general_warnings(basis, dictionaries))
    if len(basis.forward.span) == 1:  # no dictionary describes position 0
        return general
    if isinstance(basis, TranscoderBasis):
        rows, warnings = sublayer_fit.measure(basis, dictionaries)
        return replace(general, sublayers=rows, warnings=general.warnings + warnings)
    explained = [_variance_explained(basis, dictionaries, layer) for layer in layers]
    return replace(
        general,
        undecomposed=[layer for layer in layers if layer not in dictionaries.decomposed],
        variance_explained=explained,
        added_to_older=[
            _added_to_older(basis, layer) for layer in layers[:-1] if dictionaries.kind == "crosscoder"
        ],
        warnings=general.warnings + _warnings(basis, dictionaries, explained),
        by_token_features=[
            _by_token_features(basis, dictionaries, layer) for layer in layers if dictionaries.tokens
        ],
    )


def _variance(basis: Basis, dictionaries: Attached, layer: int) -> float:
    """A prompt hardly has a mean, so the error is set against held-out text's variance if that is known."""
    if dictionaries.manifest is not None and (held_out := dictionaries.manifest.quality_of(layer)):
        return held_out.variance
    x = basis.forward.centre(basis.forward.residuals[layer][usual_positions(basis.forward)])
    tokens = None if layer in dictionaries.layers else dictionaries.tokens
    mean = x.mean(0) if tokens is None else tokens.calibration.bias[layer - 1]
    return float((x - mean).square().sum(1).mean())


def _mean_square(basis: Basis, layer: int, kinds: Sequence[Kind]) -> float:
    """Of the sum of a layer's components of these kinds, over the usual positions."""
    components = basis.components(2 * layer)
    total = components[components.is_among(kinds)].total(len(basis.forward.span))
    return float(total[usual_positions(basis.forward)].square().sum(1).mean())


def _variance_explained(basis: Basis, dictionaries: Attached, layer: int) -> float | None:
    variance = _variance(basis, dictionaries, layer)
    if layer not in dictionaries.decomposed or variance <= 0:
        return None
    return 1 - _mean_square(basis, layer, [Kind.ERROR]) / variance


def _by_token_features(basis: Basis, dictionaries: Attached, layer: int) -> float:
    """By how much they lower the squared error, in their place before or after the dictionary."""
    left = [Kind.ERROR, Kind.FEATURE] if dictionaries.token_features == "trained" else [Kind.ERROR]
    variance = _variance(basis, dictionaries, layer)
    before = variance if Kind.FEATURE in left else _mean_square(basis, layer, [*left, *TOKEN_FEATURES])
    return (before - _mean_square(basis, layer, left)) / variance if variance > 0 else 0.0


def _added_to_older(basis: Basis, layer: int) -> float:
    """The share of what a block writes that a crosscoder puts down to older features.

    A feature is a target only where it is born, so that part is in no edge. It is a projection: with the
    shares of the new features and of the change in the error, it adds up to 1.
    """
    forward = basis.forward
    n = len(basis.forward.span)
    below = basis.components(2 * layer)
    above = basis.components(2 * layer + 2)
    older, biases = (
        above[(above.kind == kind) & mask].total(n) - below[below.kind == kind].total(n)
        for kind, mask in ((Kind.FEATURE, ~above.is_new), (Kind.BIAS, above.is_new))
    )
    written = (forward.centre(forward.residuals[layer + 1] - forward.residuals[layer]) - biases)[1:]
    return float((older[1:] * written).sum() / written.square().sum())


def _general_warnings(basis: Basis, dictionaries: Attached) -> list[str]:
    length = len(basis.forward.span)
    found = [dictionaries.match.warning] if dictionaries.match.warning else []
    if (
        dictionaries.manifest is not None
        and dictionaries.manifest.corpus.starts_with_bos > basis.forward.first_position
    ):
        found.append(
            "the dictionaries were trained on text that starts with BOS, and this prompt has none: expect "
            "larger errors in its first positions, or put one first (--bos)"
        )
    if dictionaries.context is not None and length > dictionaries.context:
        found.append(
            f"the prompt has {length} tokens, and the dictionaries were trained on contexts of "
            f"{dictionaries.context}: expect larger errors after that, or train with a longer context"
        )
    if dictionaries.manifest is None and dictionaries.members and length > 1:
        sinks = sorted(set(range(1, length)) - set(usual_positions(basis.forward).tolist()))
        if sinks:
            found.append(
                f"the residual is as long as a sink's at position {', '.join(map(str, sinks[:10]))}, and "
                "published dictionaries may never have been trained on such: do not read their features there"
            )
    return found


def _warnings(basis: Basis, dictionaries: Attached, explained: list[float | None]) -> list[str]:
    manifest = dictionaries.manifest
    positions = usual_positions(basis.forward)
    found = []
    poor = []
    unusual = []
    for layer, here in enumerate(explained, 1):
        table = basis.components(2 * layer)
        l0 = int(torch.isin(table.position[table.kind == Kind.FEATURE], positions).sum()) / len(positions)
        if here is not None and manifest is None and layer in dictionaries.layers and here < _LEAST_EXPLAINED:
            poor.append(f"{here:.2f} in layer {layer}")
        elif here is not None and manifest is not None and (quality := manifest.quality_of(layer)):
            held_out = quality.variance_explained
            if 1 - here > _ERROR_RATIO * (1 - held_out):
                poor.append(f"{here:.2f} against {held_out:.2f} in layer {layer}")
        usual = dictionaries.layers[layer].l0 if layer in dictionaries.layers else None
        if usual and not usual / _L0_RATIO <= l0 <= usual * _L0_RATIO:
            unusual.append(f"{l0:.1f} against {usual:.1f} in layer {layer}")
    remedy = "train on text like it, or with it as a focus"
    if manifest is None:
        remedy = "check with `qktrace evaluate` that the SAEs suit this model and this text"
    for what, layers in (("variance explained", poor), ("the number of active features", unusual)):
        if layers:
            more = f", and {len(layers) - 1} more" if len(layers) > 1 else ""
            found.append(f"on this prompt {what} is far from what is usual ({layers[0]}{more}): {remedy}")
    return found
