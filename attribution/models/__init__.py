"""Hugging Face models as the engine sees them. One small adapter describes each family."""
