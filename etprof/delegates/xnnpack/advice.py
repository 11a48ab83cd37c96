"""Advice for users about work that XNNPACK does not run. Tests apply each piece of advice."""

from collections.abc import Collection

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
    "sliced-padding": "XNNPACK pads only with a constant, but takes a border of slices and a cat.",
    "padded-pool": (
        "XNNPACK refuses an average pool that counts its padding, or that has a ceil_mode which "
        "changes nothing. It takes the same pool without them, after a pad."
    ),
    "pool-as-2d": "XNNPACK has no 1-D max pool, but takes a 2-D one over a single row.",
    "fold-constants": (
        "XNNPACK takes this layer only with stored weights, and not with ones that are computed, "
        "sliced or transposed on every run."
    ),
    "plain-views": "XNNPACK takes this as a slice or a view, though not as it is written.",
}
# The layer and kernel names that suggest each rewrite, for a program profiled without its model.
_OPERATORS = {
    "plain-attention": "scaled_dot_product_attention",
    "fold-constants": "conv1d conv2d convolution linear addmm mm",
    "pooled-mean": "mean",
    "last-axis-softmax": "softmax",
    "batched-matmul": "matmul expand_copy",
    "broadcast-upsample": "upsample_nearest2d",
    "multiplied-power": "pow",
    "sliced-padding": "pad reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d",
    "padded-pool": "avg_pool2d",
    "pool-as-2d": "max_pool1d max_pool2d_with_indices",
    "plain-views": (
        "select select_copy squeeze squeeze_copy unsqueeze unsqueeze_copy split split_copy chunk "
        "split_with_sizes split_with_sizes_copy unbind unbind_copy expand"
    ),
}
_REWRITE_OF = {op: rewrite for rewrite, ops in _OPERATORS.items() for op in ops.split()}
# These operators are common, so they suggest a rewrite only when the whole set appears together.
_DECOMPOSITIONS = [
    ("plain-attention", {"eq", "logical_not", "any", "full_like", "where"}),
    ("sliced-padding", {"arange", "abs", "index"}),
    ("sliced-padding", {"arange", "clamp", "index"}),
]


def likely_rewrite(op: str, all_ops: Collection[str]) -> str:
    for rewrite, parts in _DECOMPOSITIONS:
        if op in parts and parts.issubset(all_ops):
            return rewrite
    return _REWRITE_OF.get(op, "")
