"""The search for a language model: simulate many recipes in PyTorch, and lower a few."""
