"""Compares a program's outputs and layers with the float model's."""
