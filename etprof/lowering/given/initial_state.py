"""Finds the buffers whose initial values are missing from a program that was lowered elsewhere.

By default ExecuTorch stores only the shape of a buffer that the model writes to. etprof's own
builds store the value too.
"""

from collections import Counter

from etprof.model.export import Subject
from etprof.records.program import Method


def lost(method: Method, subject: Subject) -> tuple[str, ...]:
    """The names of the model's buffers that start non-zero, and that the program has no value for.

    A .pte does not name its buffers, so they are matched with the model's by shape.
    """
    in_program = [tensor for tensor in method.tensors if tensor.role == "state"]
    stored = Counter(tensor.value.shape for tensor in in_program if tensor.has_initial_value)
    unset = {tensor.value.shape for tensor in in_program if not tensor.has_initial_value}
    shapes = {
        name: tuple(buffer.shape)
        for name, buffer in subject.model.named_buffers()
        if name in subject.state_names and buffer.any()
    }
    needed = Counter(shapes.values())
    return tuple(
        name for name, shape in shapes.items() if shape in unset and stored[shape] < needed[shape]
    )
