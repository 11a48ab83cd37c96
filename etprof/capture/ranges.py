"""What meets each static quantizer: its range, the levels it uses, and whose observer it shares."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etprof.analysis import operators
from etprof.analysis.metrics import decibels
from etprof.capture import graph
from etprof.records.graph import Call
from etprof.records.measurement import QuantizedTensor

_BINS = 32
_FEW_CHANNELS, _FEW_VALUES = 0.1, 0.002  # the shares that count as outliers


class _Seen:
    """Sums over the samples, for one quantize node. Channels are axis 1 of a feature map, and else the last axis."""

    def __init__(self, node: Node, channels_first: bool) -> None:
        self.scale, self.zero_point, self.lowest, self.highest = node.args[1:5]
        self.axis = 1 if channels_first else -1
        self.counts = np.zeros(self.highest - self.lowest + 1, np.int64)
        self.low, self.high, self.clipped, self.clip_noise = np.inf, -np.inf, 0, 0.0
        self.channels: np.ndarray | None = None  # rows: largest magnitude, signal, noise

    def add(self, value: torch.Tensor) -> None:
        if not value.numel():
            return
        value = value.float().nan_to_num(0.0, 1e30, -1e30)
        free = (value * (1 / self.scale)).round_().add_(self.zero_point)
        level = free.clamp(self.lowest, self.highest)
        self.counts += torch.bincount(
            (level - self.lowest).flatten().int(), minlength=len(self.counts)
        ).numpy()
        noise = (value - (level - self.zero_point) * self.scale).double().square_()
        outside = (free - level).abs_() > 1  # one level over is only how observers round their ends
        self.clipped += int(outside.sum())
        self.clip_noise += float(noise[outside].sum())
        self.low, self.high = min(self.low, float(value.min())), max(self.high, float(value.max()))

        def by_channel(tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor.movedim(self.axis, 0).flatten(1)
                if tensor.ndim > 1
                else tensor.reshape(1, -1)
            )

        sums = (
            by_channel(value).abs().amax(1),
            by_channel(value.double().square_()).sum(1),
            by_channel(noise).sum(1),
        )
        found = np.stack([each.numpy() for each in sums])
        if (
            self.channels is not None and self.channels.shape != found.shape
        ):  # a dynamic last axis holds no channels
            found, self.channels = (
                np.array([[c[0].max()], [c[1].sum()], [c[2].sum()]]) for c in (found, self.channels)
            )
        self.channels = (
            found
            if self.channels is None
            else np.stack([np.maximum(found[0], self.channels[0]), *(found + self.channels)[1:]])
        )

    def figures(self) -> dict[str, Any]:
        assert self.channels is not None
        peaks, signal, noise = self.channels
        alive = signal > 0
        magnitudes = np.abs(np.arange(self.lowest, self.highest + 1) - self.zero_point)
        # All but a few channels, or all but a few of the values that are not zero, stay under `bulk`.
        by_channel = (
            np.quantile(peaks[alive], 1 - _FEW_CHANNELS, method="lower") if alive.any() else 0.0
        )
        tail = np.cumsum(np.bincount(magnitudes, self.counts)[::-1])[::-1] / self.counts.sum()
        by_value = (np.count_nonzero(tail > _FEW_VALUES) - 0.5) * self.scale
        typical = [decibels(s, n) for s, n in zip(signal[alive], noise[alive])]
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
            "sqnr_db": decibels(signal.sum(), noise.sum()),
            "unclipped_sqnr_db": decibels(signal.sum(), max(noise.sum() - self.clip_noise, 0)),
            "bulk": float(min(by_channel, by_value)),
            "bulk_sqnr_db": float(np.quantile(typical, 0.5, method="lower")) if typical else np.inf,
            "histogram": tuple(int(part.sum()) for part in np.array_split(self.counts, _BINS)),
        }


class Ranges:
    def __init__(self, built: ExportedProgram, calls: Sequence[Call]) -> None:
        self._ids = {call.node: call.id for call in calls}
        self._seen: dict[Node, _Seen] = {}
        self._quantizers: dict[str, list[Node]] = defaultdict(list)
        channels_first: dict[Node, bool] = {}
        for node in built.graph.nodes:
            op = operators.short_name(graph.target(node))
            sources = [
                channels_first[each] for each in node.all_input_nodes if each in channels_first
            ]
            if op.startswith("conv") or op in (
                "linear",
                "matmul",
                "permute",
                "transpose",
                "view",
                "reshape",
                "flatten",
            ):
                channels_first[node] = op.startswith("conv")
            elif sources or node.name in built.graph_signature.user_inputs:
                channels_first[node] = (
                    sources[0] if sources else len(graph.shape_of(node) or ()) == 4
                )
            if graph.is_static_quantize(node) and node.args[4] - node.args[3] < 1 << 16:
                self._seen[node] = _Seen(node, channels_first.get(node, False))
                twins = self._quantizers[_producer(node).name]
                twins += [node] * all(twin.args[1:] != node.args[1:] for twin in twins)

    def see(self, name: str, value: Any) -> None:
        """The float model's value for a node of the quantized graph. The runtime's would blame harm done upstream."""
        for quantize in self._quantizers.get(name, ()):
            self._seen[quantize].add(value)

    def result(self) -> tuple[QuantizedTensor, ...]:
        seen = {node: sums for node, sums in self._seen.items() if sums.channels is not None}
        group = {node: number for number, node in enumerate(seen)}
        joins: dict[Node, list[Node]] = defaultdict(list)

        # Tensors share an observer if one operator touches both and their scales are the very same.
        touching: dict[Node, list[Node]] = defaultdict(list)
        for node in seen:
            for each in (_producer(node), *_readers(node)):
                touching[each].append(node)
        for each, nodes in touching.items():
            for first, second in (
                (a, b) for a in nodes for b in nodes if a is not b and a.args[1:5] == b.args[1:5]
            ):
                if each.op == "output":
                    continue
                low, high = sorted((group[first], group[second]))
                if low != high:
                    group = {
                        node: low if number == high else number for node, number in group.items()
                    }
                if each not in (_producer(first), _producer(second)):
                    joins[first].append(each)
        by_group: dict[int, list[Node]] = defaultdict(list)
        for node, found in joins.items():
            by_group[group[node]] += found

        return tuple(
            QuantizedTensor(
                call=self._id(_producer(node)),
                name=_producer(node).name,
                readers=self._named(_readers(node)),
                group=group[node],
                joins=self._named([*joins[node], *by_group[group[node]]]),
                **sums.figures(),
            )
            for node, sums in seen.items()
        )

    def _id(self, node: Node) -> str:
        return self._ids.get(graph.provenance(node).name, "") if node.op == "call_function" else ""

    def _named(self, nodes: Sequence[Node]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self._id, nodes))))


def _producer(node: Node) -> Node:
    while graph.converts(node) or operators.short_name(graph.target(node)) == "dropout":
        node = node.args[0]
    return node


def _readers(node: Node) -> list[Node]:
    """Like `_producer`, this looks through dropout, which does nothing in eval mode."""
    found = graph.readers(node)
    return [
        each
        for reader in found
        for each in ([reader] if _producer(reader) is reader else _readers(reader))
    ]
