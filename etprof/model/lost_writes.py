"""Rejects or mends an exported graph that would miss a write that the model makes.

`torch.export` does not trace `Tensor.data`. It silently drops `tensor.data = value`. For any other
use it records a constant with no storage, and lowering that crashes the process.
"""

from contextlib import suppress

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.errors import EtprofError
from etprof.model import graph, user_code
from etprof.upstream import private

DATA_ADVICE = (
    "leave `.data` out. Keep state in a buffer (register_buffer) and write to that directly, as in "
    "`self.state.add_(1)` or `self.state.copy_(value)`. To only read a tensor, use `.detach()`"
)
BUFFER_ADVICE = "make that tensor a buffer, with register_buffer, so that the program can keep it"
# The operators that `tensor.data = value` leaves in a non-strict export and in a strict one.
_ASSIGNMENTS = ("aten._has_compatible_shallow_copy_type.", "aten.shallow_copy_data_.")


class UsesDataError(EtprofError):
    """The model reads or assigns a tensor's `.data`."""


def data_error(place: user_code.Place) -> UsesDataError:
    cause = f"torch.export cannot follow a tensor's `.data`, which the model uses{place}"
    return UsesDataError("Export", cause, DATA_ADVICE)


def check(program: ExportedProgram) -> None:
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.nodes:
        if node.name in names and node.users:
            name = names[node.name]
            _check_constant(node, name, program.constants[name])
    check_assignments(program.graph_module)


def check_assignments(model: torch.nn.Module) -> None:
    """Look for `tensor.data = value` in every graph that the model holds."""
    for module in model.modules():  # a `no_grad` block is a graph of its own
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            if graph.target(node).startswith(_ASSIGNMENTS):
                raise data_error(user_code.of_node(node))


def keep_every_write_back(program: ExportedProgram) -> None:
    """Mend a graph that writes one value to two buffers: torch and ExecuTorch mix up its outputs.

    This makes the graph functional, as lowering will, so it also fails early if export treated one
    tensor as two. That happens with a cache that transformers holds in a buffer and in an object.
    """
    with suppress(private.SpecViolationError):
        signature = program.run_decompositions({}).graph_signature
        values = [spec.arg.name for spec in signature.output_specs if spec.target]
        if len(set(values)) == len(values):
            return
    _separate_copied_values(program)
    program.run_decompositions({})


def _separate_copied_values(program: ExportedProgram) -> None:
    aten = torch.ops.aten
    for copy in program.graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = copy.args[1]
        if not isinstance(source, Node):  # a number
            continue
        with program.graph.inserting_before(copy):
            # XNNPACK would remove a clone. A factor of True keeps every dtype.
            separate = program.graph.call_function(aten.mul.Tensor, (source, True))
        separate.meta = copy.meta | {"val": source.meta["val"].clone()}
        copy.update_arg(1, separate)
    program.graph_module.recompile()


def _check_constant(node: Node, name: str, value: torch.Tensor) -> None:
    writer = _writer_of(node)
    # A .pt2 holds zeros in place of such a constant, under the name that export made up.
    if private.is_fake(value) or (writer and name.rpartition(".")[2].startswith("lifted_tensor_")):
        raise data_error(user_code.of_node(writer or next(iter(node.users))))
    if writer:
        cause = f"the model writes to a tensor that is not a buffer{user_code.of_node(writer)}"
        raise EtprofError("Export", cause, BUFFER_ADVICE)


def _writer_of(tensor: Node) -> Node | None:
    """The first operator that writes to the tensor, or to a part of it as in `tensor[0] += 1`."""
    for user in tensor.users:
        if not isinstance(user.target, private.OpOverload) or user.args[:1] != (tensor,):
            continue
        alias = graph.schema(user).arguments[0].alias_info
        if alias and alias.is_write:
            return user
        if graph.op(user) in ("select", "slice") and (writer := _writer_of(user)):
            return writer
    return None
