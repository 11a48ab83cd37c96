"""Other ways to run the float model in PyTorch, to time beside eager: compiled, and with real int8 kernels."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from etprof.records.graph import Call
from etprof.records.recipe import Recipe


def compiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """`model` under `torch.compile`. It raises rather than run eagerly, which would be timed as if compiled."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is turned off")
        return model(*args, **kwargs)

    # Dynamo caches by code object, and gives up on one after a few models.
    forward.__code__ = forward.__code__.replace()
    # With one thread it starts no pool of compiler processes, which would outlive the call.
    made: Callable[..., Any] = torch.compile(
        forward, fullgraph=True, dynamic=False, options={"compile_threads": 1}
    )
    return made


def dynamic_int8(
    model: torch.nn.Module, recipe: Recipe, calls: Sequence[Call]
) -> tuple[torch.nn.Module, float]:
    """A copy with torchao's dynamic int8, which has kernels for `nn.Linear` alone, and its percentage of the MACs."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    twin = copy.deepcopy(model)
    modules = dict(twin.named_modules(remove_duplicate=False))
    kept = {id(module) for name, module in modules.items() if recipe.keeps(name)}
    chosen = {id(module) for module in modules.values() if type(module) is torch.nn.Linear} - kept
    # By default torchao changes Inductor's settings and the matmul precision for the whole process.
    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(twin, config, lambda module, _: id(module) in chosen)

    counted = [call for call in calls if call.macs > 0 and call.precision]
    quantized = sum(call.macs for call in counted if id(modules.get(call.module)) in chosen)
    return twin, 100 * quantized / (sum(call.macs for call in counted) or 1)
