"""Where a published SAE reads, for which model, and in which convention."""

import re

from sae_lens import SAE

from dictionaries.manifest import ModelRecord

_LENS = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|in|resid_post|out)")
# A transformers block by its module's name. What is recorded there is the block's output.
_MODULE = re.compile(r"(?:\w+\.)*(?:h|layers)[._](\d+)(?:\.output)?")
_EMBEDDING = re.compile(r"hook_embed|(?:\w+\.)*(?:embed_tokens|embed_in|wte)")


def layer_of(hook: str | None, name: str) -> int:
    """The `l` of the x_l that a hook reads: the output of block `l - 1` is the input of block `l`."""
    if hook is None:
        raise ValueError(f"{name} does not say where it reads: set its cfg.metadata.hook_name")
    if match := _LENS.fullmatch(hook):
        return int(match[1]) + (match[2] in ("resid_post", "out"))
    if match := _MODULE.fullmatch(hook):
        return int(match[1]) + 1
    if _EMBEDDING.fullmatch(hook):
        return 0
    raise ValueError(
        f"{name} reads {hook}, which is not the residual stream between two blocks: choose SAEs of "
        "hook_resid_pre or hook_resid_post"
    )


def is_centred(sae: SAE) -> bool:
    """TransformerLens's `center_writing_weights` takes the mean over d_model out of the stream."""
    metadata = sae.cfg.metadata
    return bool(
        metadata.centred or (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
    )


def hub_name(name: str) -> str:
    """sae_lens names a model as TransformerLens does: `gpt2-small` is `gpt2`."""
    try:
        from transformer_lens.supported_models import get_official_model_name

        return get_official_model_name(name)
    except (ImportError, ValueError):
        return name


def model_of(saes: dict[int, SAE], source: str) -> ModelRecord:
    """The fingerprint is empty unless qktrace trained them, and `n_layers` is the least that they need."""
    names = sorted({hub_name(name) for sae in saes.values() if (name := sae.cfg.metadata.model_name)})
    sizes = sorted({sae.cfg.d_in for sae in saes.values()})
    for found, what in ((names, "models"), (sizes, "sizes of residual")):
        if len(found) > 1:
            raise ValueError(
                f"{source} has SAEs for two {what}, {found[0]} and {found[1]}: give those of one"
            )
    metadata = next(iter(saes.values())).cfg.metadata
    fingerprint = metadata.model_fingerprint or ""
    weights = tuple(metadata.model_weights or ())
    return ModelRecord(names[0] if names else "", fingerprint, max(saes), sizes[0], weights=weights)
