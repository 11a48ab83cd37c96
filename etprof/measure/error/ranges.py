"""Statistics of each statically quantized activation: range, levels used, shared observers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.analysis.accuracy import masks
from etprof.analysis.accuracy.metrics import decibels
from etprof.measure.error.probe_graph import Quantization
from etprof.model import graph
from etprof.records.graph import Call
from etprof.records.measurement import QuantizedTensor

_BINS = 32
_MOST_LEVELS = 1 << 16  # this leaves out biases, whose int32 range is of no interest
# Up to these shares of the channels, or of the values, count as outliers.
_FEW_CHANNELS = 0.1
_FEW_VALUES = 0.002
# After these operators, channels are the last axis.
_CHANNELS_LAST = ("linear", "matmul", "permute", "transpose", "view", "reshape", "flatten")


class _Statistics:
    """The statistics of one quantize node's input, accumulated over the samples."""

    def __init__(self, node: Node, channel_axis: int) -> None:
        self.scale, self.zero_point, self.lowest, self.highest = Quantization.of(node)
        self.channel_axis = channel_axis
        self.counts = np.zeros(self.highest - self.lowest + 1, np.int64)  # of each level
        self.low, self.high = np.inf, -np.inf
        self.clipped = 0
        self.masked = False
        self.clip_noise = 0.0
        self.peaks = self.signal = self.noise = np.zeros(1)  # of each channel

    def add(self, value: torch.Tensor) -> None:
        if not value.numel():
            return
        value = value.float().nan_to_num(0.0, 1e30, -1e30)
        unclipped = (value * (1 / self.scale)).round_().add_(self.zero_point)
        level = unclipped.clamp(self.lowest, self.highest)
        noise = (value - (level - self.zero_point) * self.scale).double().square_()
        masked = masks.find(value.numpy())
        if masked is None:
            self._add_channels(value, noise)
        else:  # a mask widens the range, and is neither signal nor noise
            self.masked = True
            hidden = torch.from_numpy(masked)
            self._add_channels(value.masked_fill(hidden, 0), noise.masked_fill_(hidden, 0))
        bins = (level - self.lowest).flatten().int()
        self.counts += torch.bincount(bins, minlength=len(self.counts)).numpy()
        # One level past the end is not clipping: it comes from how observers round their range.
        outside = (unclipped - level).abs_() > 1
        self.clipped += int(outside.sum())
        self.clip_noise += float(noise[outside].sum())
        self.low = min(self.low, float(value.min()))
        self.high = max(self.high, float(value.max()))

    def _add_channels(self, value: torch.Tensor, noise: torch.Tensor) -> None:
        channels = value.shape[self.channel_axis] if value.ndim > 1 else 1
        if self.counts.any() and channels != len(self.peaks):
            channels = 1  # an axis whose size varies between samples is not a channel axis
            self.peaks = self.peaks.max(keepdims=True)
            self.signal = self.signal.sum(keepdims=True)
            self.noise = self.noise.sum(keepdims=True)

        def by_channel(tensor: torch.Tensor) -> torch.Tensor:
            if channels > 1:
                tensor = tensor.movedim(self.channel_axis, 0)
            return tensor.reshape(channels, -1)

        value = by_channel(value)
        self.peaks = np.maximum(self.peaks, value.abs().amax(1).numpy())
        self.signal = self.signal + value.double().square_().sum(1).numpy()
        self.noise = self.noise + by_channel(noise).sum(1).numpy()

    def _bulk(self) -> float:
        """The largest magnitude without outliers, whether those are channels or single values."""
        peaks = self.peaks[self.signal > 0]
        by_channel = np.quantile(peaks, 1 - _FEW_CHANNELS, method="lower") if peaks.size else 0.0
        magnitudes = np.abs(np.arange(self.lowest, self.highest + 1) - self.zero_point)
        level = np.quantile(magnitudes, 1 - _FEW_VALUES, weights=self.counts, method="inverted_cdf")
        return float(min(by_channel, (level + 0.5) * self.scale))

    def figures(self) -> dict[str, Any]:
        """The fields of a `QuantizedTensor` that come from the samples."""
        signal, noise = self.signal.sum(), self.noise.sum()
        alive = self.signal > 0
        channel_db = list(map(decibels, self.signal[alive], self.noise[alive]))
        typical_db = np.quantile(channel_db, 0.5, method="lower") if channel_db else np.inf
        return {
            "scale": float(self.scale),
            "zero_point": int(self.zero_point),
            "low": (self.lowest - self.zero_point) * self.scale,
            "high": (self.highest - self.zero_point) * self.scale,
            "levels": len(self.counts),
            "levels_used": int(np.count_nonzero(self.counts)),
            "clipped": self.clipped / int(self.counts.sum()),
            "seen_low": self.low,
            "seen_high": self.high,
            "sqnr_db": decibels(signal, noise),
            "unclipped_sqnr_db": decibels(signal, max(noise - self.clip_noise, 0)),
            "masked": self.masked,
            "widest_channel": int(self.peaks.argmax()) if len(self.peaks) > 1 else None,
            "bulk": self._bulk(),
            "bulk_sqnr_db": float(typical_db),
            "histogram": tuple(int(part.sum()) for part in np.array_split(self.counts, _BINS)),
        }


class Ranges:
    """Collects statistics for every static quantize node of the quantized graph `built`."""

    def __init__(self, built: ExportedProgram, calls: Sequence[Call]) -> None:
        self._ids = {call.node: call.id for call in calls}
        self._seen: dict[Node, _Statistics] = {}
        self._quantizers: dict[str | None, list[Node]] = defaultdict(list)  # by their producer
        axes = _channel_axes(built)
        for node in filter(graph.is_static_quantize, built.graph.nodes):
            quantization = Quantization.of(node)
            earlier = self._quantizers[_producer(node).name]
            is_repeat = any(each.args[1:] == node.args[1:] for each in earlier)
            if not is_repeat and quantization.highest - quantization.lowest < _MOST_LEVELS:
                self._seen[node] = _Statistics(node, axes.get(node, -1))
                earlier.append(node)

    def see(self, name: str | None, value: Any) -> None:
        """Record the float model's value for the node `name` of the quantized graph.

        With the runtime's value, this quantizer would be blamed for errors of earlier layers.
        """
        for quantize in self._quantizers[name]:
            self._seen[quantize].add(value)

    def result(self) -> tuple[QuantizedTensor, ...]:
        seen = [node for node, sums in self._seen.items() if sums.counts.any()]
        groups, joins = _shared_observers(seen)
        group_joins: dict[int, list[Node]] = defaultdict(list)
        for node, found in joins.items():
            group_joins[groups[node]] += found
        return tuple(
            QuantizedTensor(
                call=self._id(_producer(node)),
                name=_producer(node).name,
                readers=self._distinct_ids(_readers(node)),
                group=groups[node],
                joins=self._distinct_ids(joins[node] + group_joins[groups[node]]),
                **self._seen[node].figures(),
            )
            for node in seen
        )

    def _id(self, node: Node) -> str:
        return self._ids.get(graph.provenance(node).name, "") if node.op == "call_function" else ""

    def _distinct_ids(self, nodes: Sequence[Node]) -> tuple[str, ...]:
        ids = filter(None, map(self._id, nodes))
        return tuple(dict.fromkeys(ids))


def _channel_axes(program: ExportedProgram) -> dict[Node, int]:
    """Each node's channel axis: axis 1 for a feature map, and otherwise the last axis."""
    axes: dict[Node, int] = {}
    user_inputs = program.graph_signature.user_inputs
    for node in program.graph.nodes:
        op = graph.op(node)
        inherited = [axes[source] for source in node.all_input_nodes if source in axes]
        if op.startswith("conv"):
            axes[node] = 1
        elif op in _CHANNELS_LAST:
            axes[node] = -1
        elif inherited:
            axes[node] = inherited[0]
        elif node.name in user_inputs:
            axes[node] = 1 if len(graph.shape_of(node) or ()) == 4 else -1
    return axes


def _shared_observers(quantizers: list[Node]) -> tuple[dict[Node, int], dict[Node, list[Node]]]:
    """Each quantizer's group, and the operators that read it together with another of its group.

    Tensors share an observer if one operator touches both and their scales are the very same.
    """
    from networkx.utils import UnionFind

    touched = defaultdict(list)
    for node in quantizers:
        for operator in (_producer(node), *_readers(node)):
            if operator.op != "output":
                touched[operator].append(node)
    shared = UnionFind()
    joins = defaultdict(list)
    for operator, nodes in touched.items():
        for first, second in itertools.permutations(dict.fromkeys(nodes), 2):
            if Quantization.of(first) == Quantization.of(second):
                shared.union(first, second)
                if operator not in (_producer(first), _producer(second)):
                    joins[first].append(operator)
    numbers: dict[Node, int] = {}  # a group has the number of its first member
    groups = {node: numbers.setdefault(shared[node], at) for at, node in enumerate(quantizers)}
    return groups, joins


def _producer(node: Node) -> Node:
    while graph.converts(node) or graph.op(node) == "dropout":
        node = node.args[0]
    return node


def _readers(node: Node) -> list[Node]:
    """Like `_producer`, this looks through dropout, which does nothing in eval mode."""
    found = []
    for reader in graph.readers(node):
        found += _readers(reader) if graph.op(reader) == "dropout" else [reader]
    return found
