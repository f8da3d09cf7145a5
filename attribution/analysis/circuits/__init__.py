"""The analyses of "A Mathematical Framework for Transformer Circuits", which need no dictionaries."""
