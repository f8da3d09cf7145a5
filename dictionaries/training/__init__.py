"""Training and adapting dictionaries."""
