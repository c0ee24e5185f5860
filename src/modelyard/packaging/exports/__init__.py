"""Exporting an artifact with its release's settings, in a form that other programs run."""
