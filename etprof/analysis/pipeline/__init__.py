"""The tables and findings of a model that was profiled by its parts."""
