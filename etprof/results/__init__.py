"""The objects that users get back, such as `Profile`, `Generation` and `Comparison`."""
