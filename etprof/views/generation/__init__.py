"""The views of a language model: its speed, its answers, and both phases."""
