"""The server that shows graphs in the viewer, and saves what is done there."""
