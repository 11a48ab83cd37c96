"""A language model: its speed, its answers and its findings, over all of its phases."""
