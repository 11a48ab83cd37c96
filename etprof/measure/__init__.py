"""Measures a program's time and its error, next to the float model's."""
