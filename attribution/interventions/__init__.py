"""Changing activations and running the model: steering, patching and ablation."""
