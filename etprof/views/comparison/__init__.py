"""Views of several profiles: a comparison, a history, and the result of a regression check."""
