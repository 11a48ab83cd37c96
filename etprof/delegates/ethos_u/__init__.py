"""Ethos-U."""
