"""What one head does beyond one score: over distances, over prompts, and from its weights alone."""
