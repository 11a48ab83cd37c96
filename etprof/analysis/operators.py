"""What is known about each operator by its name."""

import math
import re
from collections.abc import Sequence

from etprof.records.graph import Shape

_CATEGORIES = {
    "matrix": """
        conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d linear
        matmul mm bmm addmm baddbmm einsum bilinear dot mv lstm gru rnn_tanh rnn_relu lstm_cell
        gru_cell
    """,
    "attention": """
        scaled_dot_product_attention native_multi_head_attention transformer_encoder_layer_fwd
        custom_sdpa custom_quantized_sdpa sdpa_with_kv_cache
    """,
    "normalization": """
        batch_norm layer_norm group_norm instance_norm rms_norm native_layer_norm native_group_norm
        native_batch_norm_legit_no_training softmax log_softmax
    """,
    "pooling": """
        max_pool1d max_pool2d max_pool3d max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d
    """,
    "reduction": """
        mean sum prod amax amin max min argmax argmin any all var std var_mean norm
        linalg_vector_norm cumsum topk sort logsumexp
    """,
    "data movement": """
        view reshape flatten unflatten permute transpose t squeeze unsqueeze expand expand_as
        view_as reshape_as contiguous clone copy alias detach to type_as to_dim_order
        clone_dim_order cat concat stack split split_with_sizes chunk unbind slice select narrow
        index index_select index_put index_copy gather scatter slice_scatter select_scatter
        embedding pad constant_pad_nd repeat repeat_interleave tile roll flip et_view pixel_shuffle
        pixel_unshuffle upsample_nearest2d upsample_bilinear2d upsample_bicubic2d unfold im2col
        movedim swapaxes dropout feature_dropout lift_fresh as_strided numpy_T mT meshgrid
        update_cache
    """,
    "creation": """
        arange zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones
        new_full scalar_tensor eye linspace fill zero tril triu
    """,
    "elementwise": """
        add sub rsub mul div pow neg abs sqrt rsqrt square exp log sin cos tanh sigmoid erf relu
        relu6 hardtanh clamp clamp_min clamp_max clip gelu silu hardswish hardsigmoid leaky_relu elu
        prelu mish softplus glu where masked_fill eq ne lt le gt ge and or iand ior logical_not
        logical_and logical_or bitwise_and bitwise_or bitwise_not minimum maximum floor ceil round
        reciprocal sign remainder floor_divide true_divide addcmul log1p
    """,
}
_CATEGORY_OF = {op: category for category, ops in _CATEGORIES.items() for op in ops.split()}
# Without an ETRecord, a delegate's kernel has only its own name. This is the operator it is like.
_OPERATOR_OF_KERNEL = {
    "fully connected": "linear", "dynamic fully connected": "linear",
    "batch matrix multiply": "bmm", "deconvolution": "convolution",
    "scaled dot-product attention": "scaled_dot_product_attention",
    "average pooling": "avg_pool2d", "global average pooling": "adaptive_avg_pool2d",
    "max pooling": "max_pool2d", "argmax pooling": "max_pool2d", "static mean": "mean",
    "static reshape": "reshape", "static slice": "slice", "concatenate": "cat",
    "constant pad": "pad", "resize bilinear": "upsample_bilinear2d",
    "subtract": "sub", "multiply": "mul", "divide": "div", "negate": "neg", "ceiling": "ceil",
    "square root": "sqrt", "reciprocal square root": "rsqrt", "sine": "sin", "cosine": "cos",
    "leakyrelu": "leaky_relu", "approxgelu": "gelu",
    # XNNPACK's lookup tables stand for any function of one value.
    "unary elementwise": "sigmoid", "invalid unary op": "sigmoid",
}  # fmt: skip

CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip"}
BATCH_NORMS = {"batch_norm", "native_batch_norm_legit_no_training"}
FUSABLE = CLAMPS | BATCH_NORMS  # a backend can fold these into the layer before them
JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
PADS = {"pad", "constant_pad_nd"}
IDENTITIES = {
    "dropout", "feature_dropout", "contiguous", "clone", "alias", "detach", "to", "type_as",
}  # fmt: skip


def short_name(target: str) -> str:
    """Return the bare operator name: "add" for "aten.add_.Tensor" and for "aten::add.out"."""
    namespace, *rest = re.split(r"::|\.", target)
    return (rest[0] if rest else namespace).strip("_")


def category(op: str) -> str:
    op = _OPERATOR_OF_KERNEL.get(op, op)
    return _CATEGORY_OF.get(op) or _CATEGORY_OF.get(op.removesuffix("_copy"), "other")


def conversion(target: str) -> str:
    """Return "quantize" or "dequantize" for an operator that converts number formats, else ""."""
    op = short_name(target)
    if op.startswith("dequantize_"):
        return "dequantize"
    return "quantize" if op.startswith(("quantize_", "choose_qparams")) else ""


def macs(
    op: str, inputs: Sequence[Shape | None], output: Shape | None, transposed: bool = False
) -> float:
    """Return the multiply-accumulate count of a matrix operator, or NaN for any other."""
    shapes = [shape for shape in inputs if shape]
    if output is None or len(shapes) < 2:
        return math.nan
    if op.startswith("conv") and category(op) == "matrix":
        return math.prod(shapes[0] if transposed else output) * math.prod(shapes[1][1:])
    if op in ("linear", "matmul", "mm", "bmm", "mv", "dot"):
        return math.prod(output) * shapes[0][-1]
    if op in ("addmm", "baddbmm"):
        return math.prod(output) * shapes[-2][-1]
    if op == "scaled_dot_product_attention" and len(shapes) > 2:
        query, key, value = shapes[:3]
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if op in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        matrices = [shape for shape in shapes[1:] if len(shape) == 2]
        return math.prod(shapes[0][:-1]) * sum(map(math.prod, matrices))
    return math.nan
