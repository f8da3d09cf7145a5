"""The ways to split the stream into components. Each implements `Basis`, and the rest is written once."""
