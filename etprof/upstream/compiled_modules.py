"""Detects and undoes `torch.compile`, for which torch has no public functions."""

from types import MethodType

from torch.nn import Module


def is_compiled(module: Module) -> bool:
    return module._compiled_call_impl is not None or _has_compiled_forward(module)


def _has_compiled_forward(module: Module) -> bool:
    """Detect a compiled `forward`. `torch.compiler.disable` also wraps it, but compiles nothing."""
    wrapped = hasattr(module.forward, "_torchdynamo_orig_callable")
    return wrapped and not getattr(module.forward, "_torchdynamo_disable", False)


def uncompile(module: Module) -> Module:
    """Undo `torch.compile(module)`, `module.compile()` and a compiled `forward`, at any depth."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    if "_orig_mod" in module._modules and not has_hooks:
        return uncompile(module._orig_mod)
    vars(module).pop("_compiled_call_impl", None)
    if "_orig_mod" in module._modules:  # the wrapper stays, since its hooks are part of the model
        vars(module)["forward"] = module._orig_mod.__call__
    elif _has_compiled_forward(module):
        original = module.forward._torchdynamo_orig_callable
        is_decorated = isinstance(module.forward, MethodType)
        vars(module)["forward"] = MethodType(original, module) if is_decorated else original
    for name, child in list(module._modules.items()):
        if child is not None:
            module._modules[name] = uncompile(child)
    return module
