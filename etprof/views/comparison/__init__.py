"""Views of several profiles: a comparison, a history and the gate's verdict."""
