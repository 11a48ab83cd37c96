"""The views of a model that was profiled by its parts."""
