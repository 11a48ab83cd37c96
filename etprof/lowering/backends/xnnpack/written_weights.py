"""Keeps a layer out of XNNPACK if the model writes to its weights.

XNNPACK packs weights once, when the program loads. Its partitioner takes any buffer for a constant,
so such a layer would fail to lower, or crash when it runs.
"""

import logging
from functools import partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from etprof.model import graph

# For each operator, the index of the argument that is its input. The other arguments are weights.
_INPUT_INDEX = {
    "linear.default": 0,
    "convolution.default": 0,
    "addmm.default": 1,
    "mm.default": 0,
    "prelu.default": 0,
    "_native_batch_norm_legit_no_training.default": 0,
}


def refuse(partitioner: Any) -> Any:
    for name, config in partitioner.target_partitioner_configs.items():
        if name in _INPUT_INDEX:
            config.check_constraints = partial(_check_unless_written, config.check_constraints)
    return partitioner


def has_written_weights(node: Node, program: ExportedProgram) -> bool:
    input_index = _INPUT_INDEX.get(graph.target(node).removeprefix("aten."))
    signature = program.graph_signature
    if input_index is None or not signature.buffers_to_mutate:
        return False
    written, buffers = set(signature.buffers_to_mutate.values()), signature.inputs_to_buffers
    weights = [each for index, each in enumerate(node.args) if index != input_index]
    return any(isinstance(each, Node) and buffers.get(each.name) in written for each in weights)


def _check_unless_written(stock_check: Any, node: Node, program: ExportedProgram) -> bool:
    from executorch.exir.backend.utils import WhyNoPartition

    if has_written_weights(node, program):
        WhyNoPartition(logging.getLogger(__name__))(node, "the model writes to its weights")
        return False
    return stock_check(node, program)
