"""Maps ExecuTorch's and PyTorch's profiling events to the layers of the float model."""
