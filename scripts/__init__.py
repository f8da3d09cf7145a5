"""Benchmarks and case studies, run from the repository's root: `python -m scripts.benchmarks.trace`."""
