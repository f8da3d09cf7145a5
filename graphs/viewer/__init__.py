"""The interactive page, and the server that keeps what is done on it."""
