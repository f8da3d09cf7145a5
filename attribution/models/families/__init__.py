"""One adapter for each family, which reads a transformers model into the engine's sublayers."""
