"""XNNPACK's kinds of node, and the names of the kernels that each can run as."""

import re

TABLE = "invalid unary op"  # a lookup table, for a run of elementwise nodes on 8-bit data
PACK = "pack lh"  # on CPUs with SME, it can come before a matrix kernel to rearrange its input
APPENDED = "AppendedConvert"  # not in the schema: the runtime adds these nodes itself
_COPY = ("copy", "static reshape")
_CONCATENATE = ("concatenate", "copy")
_CONVOLUTION = ("convolution", "fully connected")  # a 1x1 convolution runs as a matrix product
_UNARY = {
    "Sigmoid": "sigmoid", "Clamp": "clamp", "Floor": "floor", "SquareRoot": "square root",
    "Ceiling": "ceiling", "Hardswish": "hardswish", "LeakyReLU": "leakyrelu", "Negate": "negate",
    "Square": "square", "ELU": "elu", "Abs": "abs", "Log": "log", "Gelu": "gelu", "Tanh": "tanh",
    "ReciprocalSquareRoot": "reciprocal square root", "Exp": "exp", "Sin": "sine", "Cos": "cosine",
    "ApproxGelu": "approxgelu",
}  # fmt: skip
KERNELS: dict[str, tuple[str, ...]] = {
    **{kind: (name, TABLE, "unary elementwise") for kind, name in _UNARY.items()},
    **{f"Concatenate{count}": _CONCATENATE for count in range(2, 6)},
    "Add": ("add",),
    "Subtract": ("subtract",),
    "Multiply": ("multiply", "square"),
    "Div": ("divide", "multiply"),
    "Minimum": ("minimum", "clamp"),
    "Maximum": ("maximum", "clamp"),
    "PReLU": ("prelu",),
    "FullyConnected": ("fully connected", "dynamic fully connected"),
    "Conv2d": _CONVOLUTION,
    "DepthwiseConv2d": _CONVOLUTION,
    "ConvTranspose2d": ("deconvolution",),
    "BatchMatrixMultiply": ("batch matrix multiply", "fully connected"),
    "ScaledDotProductAttention": ("scaled dot-product attention",),
    "Softmax": ("softmax",),
    "StaticTranspose": ("transpose", *_COPY),
    "StaticReshape": _COPY,
    "Copy": _COPY,
    "StaticSlice": ("slice", "static slice", *_COPY),
    "StaticConstantPad": ("constant pad",),
    "StaticResizeBilinear2D": ("resize bilinear",),
    "AvgPooling2d": ("average pooling",),
    "GlobalAvgPooling2d": ("mean", "global average pooling", "static mean"),
    "MaxPooling2d": ("max pooling",),
    "ArgMaxPooling2d": ("argmax pooling",),
    "Convert": ("convert", PACK),
    APPENDED: ("convert",),
}
EDGE_OPS = {
    "Conv2d": {"convolution"},
    "DepthwiseConv2d": {"convolution"},
    "ConvTranspose2d": {"convolution"},
    "FullyConnected": {"linear", "addmm", "mm", "bmm"},
    "BatchMatrixMultiply": {"bmm"},
    "Softmax": {"softmax"},
    "Sigmoid": {"sigmoid", "silu"},
    "Tanh": {"tanh"},
    "Gelu": {"gelu"},
    "Subtract": {"sub"},
    "Add": {"add"},
    "Clamp": {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip"},
}

MATRIX = {"FullyConnected", "Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "BatchMatrixMultiply"}
# XNNPACK can fuse these into a neighbour, or find that they do nothing.
VANISHING = {
    "Clamp", "Convert", "StaticReshape", "StaticTranspose", "StaticConstantPad", "Copy",
    "StaticSlice",
}  # fmt: skip
ELEMENTWISE = {
    *_UNARY, "Convert", "Add", "Subtract", "Multiply", "Div", "Minimum", "Maximum", "PReLU",
}  # fmt: skip
# These node kinds work on any float type, so they need no fp16 kernel.
ANY_TYPE = (VANISHING - {"Clamp"}) | {kind for kind in KERNELS if kind.startswith("Concatenate")}
FAMILIES = {name for names in KERNELS.values() for name in names}
MATRIX_FAMILIES = {name for kind in MATRIX for name in KERNELS[kind]}


def family(event: str) -> str:
    """Return a kernel's family, such as "convolution" for "Convolution (NHWC, F32) IGEMM #7"."""
    return re.split(r" \(| #", event)[0].lower()


def is_matrix(event: str) -> bool:
    return family(event) in MATRIX_FAMILIES


def is_convert(event: str) -> bool:
    return family(event) == "convert"


def is_requantized(event: str) -> bool:
    """Return whether the kernel is a float matrix product whose second operand is quantized."""
    return event.startswith("Batch Matrix Multiply (NC, F32, QC8W)")


def is_integer(event: str) -> bool:
    """Return whether the kernel is a quantized matrix kernel ("QS8" or "QC4W" in its name)."""
    quantized = bool(re.search(r"\bQ[A-Z]+[48]", event))
    return quantized and is_matrix(event) and not is_requantized(event)
