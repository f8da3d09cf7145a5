"""From text, or from the model itself, to residuals on disk."""
