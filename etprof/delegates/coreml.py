"""The reader for Core ML.

Core ML times only a whole prediction, and divides that time among the operations by static cost.

An event's name is "<output>:<operation>", a key of the delegate map. Events are in nanoseconds,
on a clock of their own, and in no order (backends/apple/coreml/runtime/sdk).
"""

import json
import re
from collections.abc import Collection, Sequence

from etprof.delegates.partition import Kernel, Partition
from etprof.delegates.reader import DelegateReader
from etprof.records.graph import Call
from etprof.records.program import Blob, Library

_SYMBOL = re.compile(r"\w+:[a-z][a-z0-9_]*")
_MS_PER_NS = 1e-6
_INDEX_START = b'{"nodes":'
_LONGEST_INDEX = 1 << 16
_MATRIX_OPERATIONS = ("conv", "conv_transpose", "linear", "matmul")
_WEIGHTLESS_MATRIX_CALLS = ("scaled_dot_product_attention", "einsum")
_CONVERSIONS = ("quantize", "dequantize")
_ESTIMATE = (
    "Core ML's times by layer are estimates: it measures only a whole partition, and shares that "
    "out by a static cost model."
)


class CoreMlReader(DelegateReader):
    backend = "coreml"
    library = Library("coremldelegate", "backend_coreml")
    title = "Core ML"
    is_built = fixed_scales = leaves_layers_out = True

    def read_blob(self, blob: memoryview) -> Blob:
        """The blob is a folder's files concatenated, followed by a byte-reversed JSON index."""
        tail = bytes(blob[-_LONGEST_INDEX:])[::-1]
        if not tail.startswith(_INDEX_START):
            return super().read_blob(blob)
        index, _ = json.JSONDecoder().raw_decode(tail.decode("ascii", "replace"))
        weights = [each for each in index["nodes"] if each["name"] == "weight.bin"]
        return Blob(sum(int(each["dataRegion"]["size"]) for each in weights))

    def recognizes(self, event: str) -> bool:
        return bool(_SYMBOL.fullmatch(event))

    def computes_in_half(self, mapped: Collection[str]) -> bool:
        return any("_cast_fp16:" in symbol for symbol in mapped)

    def kernels(self, partition: Partition) -> list[Kernel]:
        computed = set(_computed_calls(partition))
        kernels = []
        for event in sorted(partition.events, key=lambda event: event.start):
            operation = _operation(event.name)
            calls = partition.links.calls_of(partition.delegate_map.get(event.name, ()))
            if operation in _MATRIX_OPERATIONS and calls:
                calls = _with_matrix_call(calls, partition, computed)
            overhead, near = "", ""
            if operation in _CONVERSIONS or _changes_precision(event.name, calls, partition):
                overhead, near, calls = operation, next(iter(calls), ""), ()
            elif not calls:
                calls = partition.only_layer
            timed = partition.on_own_clock(event, _MS_PER_NS)
            kernels.append(
                Kernel(
                    timed, event.name, operation, self.backend, calls, overhead, near,
                    estimate=_ESTIMATE,
                )
            )  # fmt: skip
        return self.fill_call(partition, kernels)

    def untimed_calls(self, partition: Partition) -> Sequence[str]:
        """Core ML logs nothing for an operation whose cost it cannot estimate."""
        return _computed_calls(partition)


def _operation(symbol: str) -> str:
    return symbol.rpartition(":")[2]


def _computed_calls(partition: Partition) -> tuple[str, ...]:
    """Return the calls with a Core ML operation other than a constant, cast or (de)quantize."""
    handles: list[int] = []
    for symbol, mapped in partition.delegate_map.items():
        if not _operation(symbol).startswith(("const", "cast", *_CONVERSIONS)):
            handles += mapped
    return partition.links.calls_of(handles)


def _changes_precision(symbol: str, calls: Sequence[str], partition: Partition) -> bool:
    """Return whether this is a float32/float16 cast that Core ML inserted.

    Such a cast has the debug handle of the layer next to it.
    """
    is_in_model = any(partition.calls[call].op in ("to", "to_copy", "type_as") for call in calls)
    return _operation(symbol) == "cast" and not is_in_model


def _with_matrix_call(
    calls: tuple[str, ...], partition: Partition, computed: set[str]
) -> tuple[str, ...]:
    """Extend `calls` back to the convolution or matrix product that they were fused into.

    After fusion with a batch norm, bias or scale, only the last call's debug handle remains.
    """
    found = [partition.calls[call] for call in calls]
    while not any(map(_multiplies, found)):
        sources = [partition.calls[source] for source in found[0].inputs]
        fused = [each for each in sources if each.id not in computed and not each.constant]
        if len(fused) != 1 or fused[0] in found:
            return calls
        found.insert(0, fused[0])
    return tuple(call.id for call in found)


def _multiplies(call: Call) -> bool:
    return call.macs > 0 or call.op.startswith(("conv", "linear", *_WEIGHTLESS_MATRIX_CALLS))
