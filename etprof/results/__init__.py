"""What users hold: a `Profile`, and a `Comparison` of several."""
