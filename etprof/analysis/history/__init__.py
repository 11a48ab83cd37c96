"""Saved results over time."""
