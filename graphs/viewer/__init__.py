"""The interactive page of one graph."""
