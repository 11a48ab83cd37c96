"""Follows a channel with a wide range, from the layer that creates it to the one that shrinks it.

Every quantized tensor on the way takes its range from that channel, so a recipe has to keep all of
them in float. If just one stays quantized, it rounds the other channels to zero.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from etprof.analysis import operators
from etprof.analysis.evidence import Evidence
from etprof.records.measurement import QuantizedTensor

_WIDE_RATIO = 4  # a range that is four times too wide costs two bits
_WIDE_DB = 12  # two bits, expressed as SQNR


def peak_of(tensor: QuantizedTensor) -> float:
    """Return the tensor's largest magnitude, limited to what its quantized range can represent."""
    return min(max(-tensor.seen_low, tensor.seen_high), max(-tensor.low, tensor.high))


def _is_wide(tensor: QuantizedTensor) -> bool:
    return peak_of(tensor) >= _WIDE_RATIO * tensor.bulk or _starves_most_channels(tensor)


def _starves_most_channels(tensor: QuantizedTensor) -> bool:
    """Whether a typical channel has lost two bits, however many channels are wide."""
    return tensor.sqnr_db - tensor.bulk_sqnr_db >= _WIDE_DB


class _Link(NamedTuple):
    """Two quantized tensors, by position in `quantization`, with no third one between them."""

    earlier: int
    later: int
    has_matrix: bool  # whether a convolution or a matrix product lies between them


class WideChannels:
    """Tracks wide channels between tensors, which are identified by position in `quantization`."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._tensors = evidence.measurement.quantization
        self._made_by: dict[str, list[int]] = defaultdict(list)
        self._read_by: dict[str, list[int]] = defaultdict(list)
        for position, tensor in enumerate(self._tensors):
            self._made_by[tensor.call].append(position)
            for reader in tensor.readers:
                self._read_by[reader].append(position)

        # For each tensor, the neighbouring tensors that contain the same wide channel.
        self._carriers: dict[int, list[int]] = defaultdict(list)
        for position in range(len(self._tensors)):
            for link in self._links_to(position):
                if self._carries(link):
                    self._carriers[link.earlier].append(link.later)
                    if _is_wide(self._tensors[link.earlier]):
                        self._carriers[link.later].append(link.earlier)

    def follow(self, starts: Iterable[int]) -> list[int]:
        """Return the tensors that contain the wide channels of `starts`, in graph order."""
        found: set[int] = set()
        pending = list(starts)
        while pending:
            position = pending.pop()
            if position not in found:
                found.add(position)
                pending += self._carriers[position]
        return sorted(found)

    def _links_to(self, later: int) -> Iterator[_Link]:
        """Walk back from a tensor through the layers whose results are not quantized."""
        calls = self._evidence.calls
        pending = [(self._tensors[later].call, False)]
        seen = set()
        while pending:
            step = pending.pop()
            name, has_matrix = step
            if step in seen or name not in calls:
                continue
            seen.add(step)
            has_matrix |= operators.category(calls[name].op) in ("matrix", "attention")
            sources = list(self._read_by[name])
            for source in calls[name].inputs:
                if self._made_by[source]:
                    sources += self._made_by[source]
                else:
                    pending.append((source, has_matrix))
            for earlier in set(sources):
                yield _Link(earlier, later, has_matrix)

    def _carries(self, link: _Link) -> bool:
        """Whether a wide channel of the earlier tensor is still wide in the later one."""
        earlier, later = self._tensors[link.earlier], self._tensors[link.later]
        if link.has_matrix:
            # Most such layers mix the channels. A depthwise convolution leaves each in its place.
            if later.widest_channel == earlier.widest_channel:
                return _is_wide(later)
            return _starves_most_channels(earlier) and _starves_most_channels(later)
        # After a reshape the channel has no single index, but its large values are still there.
        return _is_wide(later) or _WIDE_RATIO * peak_of(later) > peak_of(earlier)


def layers_around(evidence: Evidence, tensors: Iterable[int]) -> list[str]:
    """Return the layers that write or read these tensors. All must be in float for them to be."""
    layers = []
    for row in evidence.quantization.iloc[list(tensors)].itertuples():
        layers += [row.layer, *row.readers]
    return list(dict.fromkeys(filter(None, layers)))
