"""Chooses a number format for each layer, for `optimize`. Start at `proposals.py`."""
