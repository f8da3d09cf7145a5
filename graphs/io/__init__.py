"""Reading and writing a graph's file."""
