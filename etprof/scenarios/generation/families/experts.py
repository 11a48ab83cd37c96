"""A mixture of experts, as two Linears over all of its experts.

transformers loops over the experts that were chosen, which cannot be exported. Its "batched_mm"
form exports, but it copies an expert's weights for each token, and no recipe can quantize it. Here
every expert runs on every token, and one that was not chosen gets a weight of zero.
"""

from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter, functional

from etprof.upstream import private

# transformers sets these on every module that holds its experts' weights stacked.
_MARKS = ("has_gate", "has_bias", "is_transposed")


def find(model: Module) -> list[Any]:
    return [module for module in model.modules() if all(hasattr(module, name) for name in _MARKS)]


def notes(model: Module) -> list[str]:
    stacks = find(model)
    if not stacks:
        return []
    return [
        f"The program runs all {len(stacks[0].down_proj)} experts on every token and keeps the "
        "chosen ones' results, so that they are Linears that a recipe can quantize. PyTorch runs "
        "only the chosen experts, so it does less work."
    ]


def use_linears(model: Module) -> None:
    """Change the model in place. It must be a copy of the user's."""
    for experts in find(model):
        if getattr(experts, "has_post_expert_norm", False):
            raise NotImplementedError("its experts each normalize their own output")
        up_name = "gate_up_proj" if experts.has_gate else "up_proj"
        up, down = getattr(experts, up_name), experts.down_proj
        if experts.is_transposed:
            up, down = up.transpose(1, 2), down.transpose(1, 2)
        # Each is now (experts, outputs, inputs).
        _set_weight(experts, up_name, up.flatten(0, 1))
        _set_weight(experts, "down_proj", down.transpose(0, 1).flatten(1))
        if experts.has_bias:
            _set_weight(experts, f"{up_name}_bias", getattr(experts, f"{up_name}_bias").flatten())
        vars(experts)["forward"] = partial(_run_all, experts, up_name, len(down))


def _set_weight(module: Module, name: str, value: torch.Tensor) -> None:
    setattr(module, name, Parameter(value.contiguous(), requires_grad=False))


def _run_all(
    experts: Any,
    up_name: str,
    count: int,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    is_chosen = top_k_index[..., None] == torch.arange(count)
    shares = (is_chosen.to(top_k_weights.dtype) * top_k_weights[..., None]).sum(1)
    bias = getattr(experts, f"{up_name}_bias") if experts.has_bias else None
    inner = functional.linear(hidden_states, getattr(experts, up_name), bias)
    inner = inner.unflatten(-1, (count, -1))  # (tokens, experts, features)
    inner = private.apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
    result = functional.linear((inner * shares[..., None]).flatten(1), experts.down_proj)
    return result + shares @ experts.down_proj_bias if experts.has_bias else result
