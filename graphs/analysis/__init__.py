"""What can be read off a graph's nodes and edges: influence, loadings, paths, pruning and groups."""
