"""From a request to a graph: the memory budget, the choice of nodes, labels, and the copy to the host."""
