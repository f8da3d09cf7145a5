"""How well the dictionaries suit one prompt, and what a reader must be warned of."""

from attribution.engine.activations import Activations
from graphs.names import Kind

_ERROR_RATIO = 2.5
_L0_RATIO = 2.0


def variance_explained(run: Activations) -> list[float]:
    """For layers 1..L. One prompt has no mean of its own, so the variance is the held-out text's."""
    result = []
    for quality in run.dictionaries.manifest.quality:
        components = run.components(quality.layer)
        errors = components[components.kind == Kind.ERROR].vectors()
        result.append(1 - float(errors.square().sum(1).mean()) / quality.variance)
    return result


def focused_share(run: Activations) -> float:
    """The share of the prompt's tokens, after BOS, that the dictionaries were focused on."""
    focus = {token for prompt in run.dictionaries.manifest.corpus.focus for token in run.model.encode(prompt)}
    return sum(token in focus for token in run.token_ids[1:]) / (len(run.token_ids) - 1)


def fit_warnings(run: Activations, explained: list[float]) -> list[str]:
    manifest, length = run.dictionaries.manifest, len(run.token_ids)
    found, poor, unusual = [], [], []
    if length > manifest.settings.context:
        found.append(
            f"the prompt has {length} tokens, and the dictionaries were trained on contexts of "
            f"{manifest.settings.context}: expect larger errors after that, or train with a longer context"
        )
    for held_out, here in zip(manifest.quality, explained, strict=True):
        l0 = int((run.components(held_out.layer).kind == Kind.FEATURE).sum()) / (length - 1)
        if 1 - here > _ERROR_RATIO * (1 - held_out.variance_explained):
            poor.append(f"{here:.2f} against {held_out.variance_explained:.2f} in layer {held_out.layer}")
        if not held_out.l0 / _L0_RATIO <= l0 <= held_out.l0 * _L0_RATIO:
            unusual.append(f"{l0:.1f} against {held_out.l0:.1f} in layer {held_out.layer}")
    for what, layers in (("variance explained", poor), ("the number of active features", unusual)):
        if layers:
            more = f", and {len(layers) - 1} more" if len(layers) > 1 else ""
            found.append(
                f"on this prompt {what} is far from that on held-out text ({layers[0]}{more}): "
                "train on text like it, or with it as a focus"
            )
    return found
