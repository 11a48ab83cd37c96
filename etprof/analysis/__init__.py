"""Turns records into tables. These are pure functions that import neither torch nor executorch."""
