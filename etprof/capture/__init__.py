"""Runs things: export, quantization, lowering, the runtime, PyTorch's profiler and the probe."""
