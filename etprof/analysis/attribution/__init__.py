"""Ties the runtime's events, and PyTorch's, to the layers of the float model."""
