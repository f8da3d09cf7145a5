"""From text, or from the model itself, to activations on disk."""
