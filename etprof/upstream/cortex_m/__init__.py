"""What etprof patches for the Cortex-M backend."""

# The reference kernels convolve in int32, which PyTorch cannot do with a dilation.
CONV2D = "torch.nn.functional:conv2d"
