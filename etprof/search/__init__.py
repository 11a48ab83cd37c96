"""Proposes other recipes, simulates them, and confirms them on the runtime."""
