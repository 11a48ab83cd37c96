"""What users hold: a `Profile`, a language model's `Generation`, and a `Comparison` of several."""
