"""Builds a program from a model and a recipe, or takes in one that was built elsewhere."""
