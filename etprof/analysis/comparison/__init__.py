"""Several profiles side by side."""
