"""Finds the call behind each `et_view` instruction.

A view of a dynamic shape is an instruction of its own, and ExecuTorch gives it no debug handle. So
it is found in the float graph, between the call that wrote its tensor and the call that reads it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from etprof.analysis import operators
from etprof.records.measurement import Measurement

_VIEW = "executorch_prim::et_view"


class DynamicViews:
    def __init__(self, measurement: Measurement) -> None:
        self._links = measurement.links
        self._calls = {call.id: call for call in measurement.calls}
        self._instructions = measurement.method.instructions if measurement.method else ()
        self._with_handles: set[str] = set()  # the calls that an instruction is known to compute
        self._readers = defaultdict(list)  # by instruction, those that read what it writes
        for index, instruction in enumerate(self._instructions):
            self._with_handles.update(self._links.calls_at(index))
            for source, _ in instruction.reads:
                self._readers[source].append(index)

    def find_calls(self, writer: Callable[[int, int], str]) -> dict[int, str]:
        """By instruction, the call of each view that can be placed.

        `writer` gives the call whose result an instruction writes to one of its arguments.
        """
        found = {}
        for index, instruction in enumerate(self._instructions):
            if not instruction.name.startswith(_VIEW):
                continue
            makers, maker = set(), ""  # they stay empty for a view of an input or of a weight
            if instruction.reads:
                makers = set(self._links.calls_at(instruction.reads[0][0]))
                maker = writer(*instruction.reads[0])
            if call := self._find_call(index, maker, makers):
                found[index] = call
        return found

    def _find_call(self, index: int, maker: str, makers: set[str]) -> str:
        """`makers` are all the calls of the instruction that wrote the tensor."""
        readers = {call for each in self._readers[index] for call in self._links.calls_at(each)}
        paths = [path for reader in readers for path in self._paths_into(reader)]
        if any(source == maker for source, _ in paths):
            owners = {owner for source, owner in paths if source == maker}
            if len(owners) > 1:  # views of a split's parts cannot be told apart: count them with it
                owners = {maker}
        elif maker in readers:  # an operator that was split into parts, with a view between them
            owners = {maker}
        else:  # the maker may have been fused with a later call, such as an activation
            owners = {owner for source, owner in paths if source in (makers or {""})}
        return owners.pop() if len(owners) == 1 else ""

    def _paths_into(self, reader: str) -> Iterator[tuple[str, str]]:
        """For each input of a call: the call that computed it, and the last view since.

        If the float graph has no view there, the lowering made one of a part of either call.
        """
        for source in self._calls[reader].inputs:
            view = ""
            while source and source not in self._with_handles:
                call = self._calls[source]
                if not view and call.op not in operators.IDENTITIES:
                    view = source
                if operators.category(call.op) != "data movement":
                    break
                source = call.inputs[0] if call.inputs else ""
            yield source, view or self._split_call(source, reader)

    def _split_call(self, maker: str, reader: str) -> str:
        """A matrix product of more than two dimensions is lowered with a view on each side."""
        products = [each for each in (maker, reader) if each and self._is_product(each)]
        return products[0] if len(products) == 1 else ""

    def _is_product(self, call: str) -> bool:
        return operators.category(self._calls[call].op) in ("matrix", "attention")
