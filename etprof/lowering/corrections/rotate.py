"""`rotate`: multiplies a language model's residual stream by an orthogonal matrix.

The rotation spreads a few large channels over all of them. It goes into the weights of the layers
that write to the stream, and its inverse into those that read it, so it costs nothing at run time.
A norm commutes with it once the norm's weight has been folded into the Linears that follow.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etprof.analysis.accuracy.metrics import Noise
from etprof.errors import EtprofError
from etprof.lowering.corrections.float_graph import FloatGraph
from etprof.lowering.corrections.residual_stream import Norm, ResidualStream, refusal
from etprof.lowering.rewrites import editing
from etprof.model import inputs
from etprof.model.export import Subject
from etprof.model.inputs import Batch

_SEED = 0
_SAME_DB = 60  # a rotated float32 model differs only by rounding, which is far less than this


def apply(float_graph: FloatGraph, _batches: Iterable[Batch]) -> bool:
    stream = ResidualStream(float_graph)
    rotation = make_rotation(stream.width, stream.subtracts_mean)
    for norm in stream.norms:
        _fold(float_graph, norm, rotation)
    for weight in stream.last_axis_weights:
        float_graph.replace(weight, float_graph.weight(weight) @ rotation)
    for weight in stream.first_axis_weights:
        float_graph.replace(weight, rotation.T @ float_graph.weight(weight))
    _check_outputs(float_graph)
    return True


def applies_to(subject: Subject) -> bool:
    """Whether the model's structure allows a rotation. This changes no weights, so it is cheap."""
    try:
        ResidualStream(FloatGraph(subject))
    except EtprofError:
        return False
    return True


def make_rotation(width: int, keeps_mean: bool = False) -> Tensor:
    """An orthogonal matrix that spreads each channel about evenly. It is the same on every call.

    With `keeps_mean` it leaves a vector of ones as it is, and so commutes with a layer norm.
    """
    generator = torch.Generator().manual_seed(_SEED)
    odd_part = width // (width & -width)
    random = torch.randn(odd_part, odd_part, generator=generator, dtype=torch.float64)
    rotation = torch.linalg.qr(random).Q.contiguous()
    hadamard = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / math.sqrt(2)
    while len(rotation) < width:
        rotation = torch.kron(rotation, hadamard)
    rotation *= torch.randint(2, (width, 1), generator=generator) * 2 - 1

    moved = rotation.sum(0) - 1  # how far the vector of ones has moved
    if keeps_mean and moved.norm() > 1e-9:
        mirror = moved / moved.norm()
        rotation -= 2 * torch.outer(rotation @ mirror, mirror)
    return rotation.float()


def _fold(float_graph: FloatGraph, norm: Norm, rotation: Tensor) -> None:
    """Move a norm's weight, and if possible its bias, into the Linears that read it."""
    stored = float_graph.weight(norm.weight)
    gain = stored + norm.offset
    readers = [editing.arguments(reader) for reader in norm.readers]
    if norm.bias is not None:
        shift = float_graph.weight(norm.bias)
        if all(float_graph.is_private(reader["bias"]) for reader in readers):
            for reader in readers:
                added = float_graph.weight(reader["weight"]) @ shift
                float_graph.replace(reader["bias"], float_graph.weight(reader["bias"]) + added)
            float_graph.replace(norm.bias, torch.zeros_like(shift))
        else:
            unscaled = torch.where(shift == 0, 0.0, shift / gain)
            float_graph.replace(norm.bias, unscaled @ rotation)
    for reader in readers:
        float_graph.replace(reader["weight"], float_graph.weight(reader["weight"]) * gain)
    float_graph.replace(norm.weight, torch.full_like(stored, 1 - norm.offset))


def _check_outputs(float_graph: FloatGraph) -> None:
    """The graph's structure says that the function is the same. Make sure on the example."""
    subject = float_graph.subject
    results: list[Any] = []

    def keep_outputs(node: Node, value: Any) -> Any:
        if node.op == "output":
            results.append(inputs.leaves(value))
        return value

    subject.run_graph(subject.example, keep_outputs)
    float_graph.run([subject.example], keep_outputs)
    for expected, actual in zip(*results):
        if torch.is_tensor(expected):
            noise = Noise()
            noise.add(inputs.to_numpy(expected), inputs.to_numpy(actual))
            if noise.non_finite or noise.sqnr_db < _SAME_DB:
                raise refusal(f"it changes the float model's output ({noise.sqnr_db:.0f} dB)")
