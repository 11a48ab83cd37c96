"""The public functions. Each one connects the lower-level packages to carry out one task."""
