"""Runs things: export, quantization, lowering, the runtime, the PyTorch profiler and the probe."""
