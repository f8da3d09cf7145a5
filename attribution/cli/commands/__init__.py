"""The commands. Each parses its options, makes one call to the Python API, and prints a report."""
