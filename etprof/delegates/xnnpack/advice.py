"""What users can do about work that XNNPACK does not run. A test applies each."""

LOWERING = (
    "In your own export, pass partitioner=[XnnpackPartitioner()] to to_edge_transform_and_lower."
)
FALLBACK_CURES = {
    "scaled_dot_product_attention": (
        "Write the attention out as matmul and softmax. Load a transformers model with "
        "attn_implementation='eager'; call an nn.MultiheadAttention with need_weights=True."
    ),
    "softmax": "XNNPACK takes a softmax over the last axis only. Transpose before and after it.",
    "mean": (
        "XNNPACK takes a mean over the last two of four axes, with keepdim=True. Reshape to that "
        "and back."
    ),
}
