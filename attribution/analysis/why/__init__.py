"""`why`: from one prompt to the heads that matter, and for each a reason that has been tested."""
