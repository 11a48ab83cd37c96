"""8da4w: Linears with dynamic int8 activations, and int4 weights in groups."""

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etprof.lowering.corrections.quantized_layers import round_grouped_weight
from etprof.lowering.recipes.blueprint import Blueprint
from etprof.lowering.rewrites import writes


def apply(blueprint: Blueprint) -> ExportedProgram:
    module = blueprint.module()
    convert(module, blueprint)
    return blueprint.export(module)


def convert(module: GraphModule, blueprint: Blueprint) -> None:
    """Turn each linear node into a call of an `nn.Linear`, because torchao quantizes modules."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    group_size = blueprint.recipe.group_size
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(group_size)
    )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    nodes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    written = writes.written(module.graph)
    for number, node in enumerate(nodes):
        activation, *operands = filter(None, node.args)
        if blueprint.format_of(node).module != __name__:
            continue
        if not all(each.target in parameters for each in operands):
            continue
        if written.intersection(operands):
            continue
        linear = _linear(*(parameters[each.target] for each in operands))
        if linear.in_features % group_size:
            continue
        quantize_(torch.nn.Sequential(linear), config)
        if blueprint.uses_gptq and round_grouped_weight(linear.weight, node, blueprint.corrected):
            blueprint.record_gptq()
        node.op = "call_module"
        node.target = f"linear_8da4w_{number}"
        node.args = (activation,)
        module.add_module(node.target, linear)
    module.graph.eliminate_dead_code(is_impure_node=lambda node: node.op != "get_attr")
    module.recompile()


def _linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight = torch.nn.Parameter(weight.detach())
    linear.bias = bias
    return linear
