"""A model that does not export whole: its parts run on ExecuTorch, and the rest in PyTorch."""
