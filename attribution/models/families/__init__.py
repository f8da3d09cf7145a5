"""One adapter for each layout of block, which reads a transformers model into the engine's sublayers."""
