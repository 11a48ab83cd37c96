"""Times programs and PyTorch, interleaved."""
