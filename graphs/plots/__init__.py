"""Figures for a paper. The commands, Python and the pages all show these."""
