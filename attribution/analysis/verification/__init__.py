"""Checking a saved graph against the model: its sums, and what it predicts of real ablations."""
