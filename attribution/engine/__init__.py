"""The mathematics of docs/method.md, written once for every model family."""
