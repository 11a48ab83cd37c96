"""Lets a backend see the weights of a hybrid's short convolutions."""

import torch
from torch.export import ExportedProgram


def read_weights_directly(program: ExportedProgram) -> None:
    """Replace `weight.squeeze(1).unsqueeze(1)`, as transformers writes it, with `weight`.

    A delegate leaves out a convolution whose weight is computed, and in int8 the runtime aborts.
    """
    graph = program.graph
    for restored in graph.find_nodes(op="call_function", target=torch.ops.aten.unsqueeze.default):
        squeezed = restored.args[0]
        if squeezed.target != torch.ops.aten.squeeze.dim or squeezed.args[0].op != "placeholder":
            continue
        weight = squeezed.args[0]
        if weight.meta["val"].shape == restored.meta["val"].shape:
            restored.replace_all_uses_with(weight)
            graph.erase_node(restored)
            if not squeezed.users:
                graph.erase_node(squeezed)
    program.graph_module.recompile()
