"""Findings about wrong or inaccurate values."""
