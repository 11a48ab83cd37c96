"""The private functions, classes and attributes of torch, torchao, transformers and ExecuTorch.

A name in `PATHS` is used as `private.is_fake(tensor)`. It is imported on first use, so one that has
moved fails only the step that needs it, with an error that names it.
"""

from operator import attrgetter
from typing import Any

from etprof.upstream.patching import find

PATHS = {
    "OpOverload": "torch._ops:OpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "fake_tensor_cache": "torch._subclasses.fake_tensor:FakeTensorMode.cache",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "ignore_subclasses": "torch._C:DisableTorchFunctionSubclass",
    "record_function": "torch._C._profiler:_RecordFunctionFast",
    "assume": "torch:_check",
    "pytree": "torch.utils._pytree:",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "SpecViolationError": "torch._export.verifier:SpecViolationError",
    "Cord": "executorch.exir._serialize._cord:Cord",
    "DataPayload": "executorch.exir._serialize.data_serializer:DataPayload",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    globals()[name] = find(PATHS[name])
    return globals()[name]


write_count = attrgetter("_version")  # of a tensor; each in-place operator adds to it
own_parameters = attrgetter("_parameters")  # of a module; unlike the public list, it can be changed
own_buffers = attrgetter("_buffers")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
forward_hooks = attrgetter("_forward_hooks")
codegen_of = attrgetter("_codegen")  # of a graph; it nests the arguments and the results
etrecord_or_none = attrgetter("_etrecord")  # of an EdgeProgramManager
is_annotated = attrgetter("_annotated")  # of a QuantizationAnnotation


def finished_annotation() -> Any:
    """An annotation that makes a quantizer skip its node."""
    return find("torchao.quantization.pt2e.quantizer:QuantizationAnnotation")(_annotated=True)


def unchecked_edge_config(*preserved_ops: Any) -> Any:
    """Turn off the verifier, which refuses quantized and fp16 operators that backends accept."""
    config = find("executorch.exir:EdgeCompileConfig")
    return config(_check_ir_validity=False, preserve_ops=list(preserved_ops))


def register_quantized_embeddings() -> None:
    find("executorch.exir.passes._quant_patterns_and_replacements:")


def apply_gate(experts: Any, gate_and_up: Any) -> Any:
    """The gated activation of a transformers mixture of experts, which some models override."""
    return experts._apply_gate(gate_and_up)


def set_attention(model: Any, name: str) -> None:
    """Choose the attention function of a transformers model."""
    model.config._attn_implementation = name
