"""The vectors by which features and errors read the residual."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.targets import Reading
from graphs.names import Kind


def reading_vectors(
    run: Activations, targets: Components, reading: Reading
) -> tuple[Components, Float[Tensor, "target"]]:
    """A target's value is `vector . x + offset`. An error has no encoder, so it always reads by itself."""
    offsets, is_feature = torch.zeros_like(targets.activation), targets.kind == Kind.FEATURE
    if reading == "decoder" or not is_feature.any():
        return targets, offsets
    features, vectors = targets[is_feature], targets.vectors()
    x = run.stream[features.layer][features.position]
    rows, biases = run.dictionaries.layers[features.layer].encoder(features.index, x)
    vectors[is_feature] = centred = run.model.transformer.final_norm.centre(rows)
    # An SAE of raw residuals may read their mean. The model cannot, so it is in no component.
    offsets[is_feature] = biases + (rows - centred).sum(1) * x.mean(1)
    row = torch.arange(len(targets), device=vectors.device)
    return replace(targets, directions=vectors, row=row, activation=torch.ones_like(offsets)), offsets
