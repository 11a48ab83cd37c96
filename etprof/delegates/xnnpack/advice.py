"""What users can do about work that XNNPACK does not run. A test applies each."""

LOWERING = (
    "In your own export, pass partitioner=[XnnpackPartitioner()] to to_edge_transform_and_lower."
)
REWRITES = {
    "plain-attention": (
        "ExecuTorch searches attention's scores for wholly masked rows, on slow kernels. Written "
        "as two matrix products and a softmax, it is delegated and gives the same result."
    ),
    "pooled-mean": "XNNPACK takes a mean only over the last two of four axes, with keepdim=True.",
    "last-axis-softmax": "XNNPACK takes a softmax over the last axis only.",
    "batched-matmul": "A matmul first expands its operands outside the delegate; bmm does not.",
    "broadcast-upsample": "XNNPACK has no nearest upsampling, but takes a product with ones.",
    "multiplied-power": "XNNPACK takes no power but the square, and takes repeated products.",
    "sliced-padding": "XNNPACK pads only with a constant, but takes slices and a cat.",
    "padded-pool": "XNNPACK's average pool cannot count its padding, but it can pad first.",
    "fold-constants": (
        "XNNPACK takes this layer only with stored weights, and not with ones that are computed, "
        "sliced or transposed on every run."
    ),
    "plain-views": "XNNPACK takes this as a slice or a view, though not as it is written.",
}
FALLBACK_CURES = {
    "scaled_dot_product_attention": "plain-attention",
    "softmax": "last-axis-softmax",
    "mean": "pooled-mean",
}
