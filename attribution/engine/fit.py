"""How well the dictionaries suit one prompt, and what a reader must be warned of."""

from attribution.engine.activations import Activations
from graphs.names import Kind

_ERROR_RATIO = 2.5
_L0_RATIO = 2.0
_LEAST_EXPLAINED = 0.3  # for published SAEs, which have no held-out figure to be compared with


def variance_explained(run: Activations) -> list[float | None]:
    """For layers 1..L. One prompt hardly has a mean, so the variance is the held-out text's if known."""
    manifest, result = run.dictionaries.manifest, []
    for layer in range(1, run.model.n_layers + 1):
        components, x = run.components(layer), run.residual(layer)[1:]
        own = float((x - x.mean(0)).square().sum(1).mean())
        variance = own if manifest is None else manifest.quality[layer - 1].variance
        error = float(components[components.kind == Kind.ERROR].vectors().square().sum(1).mean())
        result.append(1 - error / variance if layer in run.dictionaries.layers and variance > 0 else None)
    return result


def added_to_older(run: Activations) -> list[float]:
    """For blocks 1..L-1, the share of what each writes that a crosscoder puts down to older features.

    A feature is a target only where it is born, so that part is in no edge. It is a projection: with the
    shares of the new features and of the change in the error, it adds up to 1.
    """
    n, shares = len(run.token_ids), []
    for layer in range(1, run.model.n_layers) if run.dictionaries.kind == "crosscoder" else ():
        below, above = run.components(layer), run.components(layer + 1)
        older, biases = (
            above[(above.kind == kind) & mask].total(n) - below[below.kind == kind].total(n)
            for kind, mask in ((Kind.FEATURE, ~above.is_native), (Kind.BIAS, above.is_native))
        )
        written = (run.residual(layer + 1) - run.residual(layer) - biases)[1:]
        shares.append(float((older[1:] * written).sum() / written.square().sum()))
    return shares


def focus(run: Activations) -> list[str]:
    manifest = run.dictionaries.manifest
    return [] if manifest is None else list(manifest.corpus.focus)


def focused_share(run: Activations) -> float:
    """The share of the prompt's tokens, after BOS, that the dictionaries were focused on."""
    tokens = {token for prompt in focus(run) for token in run.model.encode(prompt)}
    return sum(token in tokens for token in run.token_ids[1:]) / (len(run.token_ids) - 1)


def fit_warnings(run: Activations, explained: list[float | None]) -> list[str]:
    dictionaries, length = run.dictionaries, len(run.token_ids)
    manifest, found, poor, unusual = dictionaries.manifest, [], [], []
    if dictionaries.context is not None and length > dictionaries.context:
        found.append(
            f"the prompt has {length} tokens, and the dictionaries were trained on contexts of "
            f"{dictionaries.context}: expect larger errors after that, or train with a longer context"
        )
    for layer, here in enumerate(explained, 1):
        l0 = int((run.components(layer).kind == Kind.FEATURE).sum()) / (length - 1)
        if here is not None and manifest is None and here < _LEAST_EXPLAINED:
            poor.append(f"{here:.2f} in layer {layer}")
        elif here is not None and manifest is not None:
            held_out = manifest.quality[layer - 1].variance_explained
            if 1 - here > _ERROR_RATIO * (1 - held_out):
                poor.append(f"{here:.2f} against {held_out:.2f} in layer {layer}")
        if (usual := dictionaries.l0.get(layer)) and not usual / _L0_RATIO <= l0 <= usual * _L0_RATIO:
            unusual.append(f"{l0:.1f} against {usual:.1f} in layer {layer}")
    remedy = "train on text like it, or with it as a focus"
    if manifest is None:
        remedy = "check with `qktrace evaluate` that the SAEs suit this model and this text"
    for what, layers in (("variance explained", poor), ("the number of active features", unusual)):
        if layers:
            more = f", and {len(layers) - 1} more" if len(layers) > 1 else ""
            found.append(f"on this prompt {what} is far from what is usual ({layers[0]}{more}): {remedy}")
    return found
