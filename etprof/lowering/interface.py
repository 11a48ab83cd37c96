"""Describes how a built program's inputs and outputs differ from the model's."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

from etprof.model.export import Subject
from etprof.records.program import Method, Value


def describe_changes(subject: Subject, method: Method) -> tuple[str, ...]:
    """One sentence for each difference. An app that ignores one fails, or misreads memory."""
    inputs = [value for value in method.inputs if value.shape is not None]
    outputs = [value for value in method.outputs if value.shape is not None]
    sentences = []
    for was, now in _changed_dtypes(subject.example.tensors(), inputs):
        sentences.append(
            f"The program takes {now} where the model takes {was}, so convert those inputs."
        )
    if any(list(value.dim_order) != sorted(value.dim_order) for value in inputs):
        sentences.append("The program takes its images in channels_last layout.")
    for was, now in _changed_dtypes(_returned_tensors(subject.program), outputs):
        sentences.append(f"It returns {now} where the model returns {was}.")
    return tuple(sentences)


def _returned_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    nodes = program.graph.output_node().args[0]
    values = [node.meta.get("val") for node in nodes if isinstance(node, torch.fx.Node)]
    return list(filter(torch.is_tensor, values))


def _changed_dtypes(
    tensors: Sequence[torch.Tensor], stated: Sequence[Value]
) -> list[tuple[str, str]]:
    """Each pair of a dtype in the model and a different one in the program.

    Tensors are paired from the end, because a program first returns any inputs that it writes to.
    """
    pairs = set()
    for tensor, value in zip(reversed(tensors), reversed(stated)):
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype != value.dtype:
            pairs.add((dtype, value.dtype))
    return sorted(pairs)
