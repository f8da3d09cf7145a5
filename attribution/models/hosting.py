"""What published dictionaries are checked against before they, or their model's weights, are fetched."""

from typing import TYPE_CHECKING

import torch

from attribution.models.devices import choose_device, choose_dtype, free_bytes
from attribution.models.loading import DeviceMap, ModelSource, named_model, outline
from dictionaries.distributed import local_device

if TYPE_CHECKING:  # it imports sae_lens
    from dictionaries.published.plans import Host


def host_of(
    given: ModelSource | None,
    dictionaries: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: DeviceMap,
    named: str,
) -> "Host":
    """The model that was given, or else the one that the dictionaries have `named`."""
    from dictionaries.published.plans import Host

    module = outline(named_model(named, dictionaries) if given is None else given)
    config = module.config.get_text_config()
    chosen = module.device
    weight_bytes = 0  # a model object has taken its memory, and a device map spreads the weights
    if chosen.type == "meta":
        chosen = choose_device(local_device(device))
        weight_bytes = module.num_parameters() * choose_dtype(dtype, chosen).itemsize * (device_map is None)
    free = free_bytes(chosen) - weight_bytes
    return Host(
        module.name_or_path or "the model",
        config.num_hidden_layers,
        config.hidden_size,
        free,
        chosen.type == "cpu",
    )
