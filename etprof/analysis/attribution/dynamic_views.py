"""Finds the call in the float model that each `et_view` instruction belongs to.

A view with a dynamic shape is a separate instruction, and ExecuTorch gives it no debug handle. So
we look for it in the float graph, between the call that wrote its tensor and the call that reads
it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from etprof.analysis import operators
from etprof.records.measurement import Measurement

_VIEW = "executorch_prim::et_view"


class DynamicViews:
    def __init__(self, measurement: Measurement) -> None:
        self._links = measurement.links
        self._calls = measurement.calls_by_id()
        self._instructions = measurement.instructions
        self._with_handles: set[str] = set()  # the calls that an instruction is known to compute
        # For each instruction, the instructions that read its output.
        self._readers = defaultdict(list)
        for index, instruction in enumerate(self._instructions):
            self._with_handles.update(self._links.calls_at(index))
            for source, _ in instruction.reads:
                self._readers[source].append(index)

    def find_calls(self, writer: Callable[[int, int], str]) -> dict[int, str]:
        """Return the call of each view instruction whose call can be identified.

        `writer(instruction, argument)` returns the call whose result is written to that argument.
        """
        found = {}
        for index, instruction in enumerate(self._instructions):
            if not instruction.name.startswith(_VIEW):
                continue
            producers, producer = set(), ""  # they stay empty for a view of an input or of a weight
            if instruction.reads:
                producers = set(self._links.calls_at(instruction.reads[0][0]))
                producer = writer(*instruction.reads[0])
            if call := self._find_call(index, producer, producers):
                found[index] = call
        return found

    def _find_call(self, index: int, producer: str, producers: set[str]) -> str:
        """`producers` are all the calls of the instruction that wrote the viewed tensor."""
        readers = {call for each in self._readers[index] for call in self._links.calls_at(each)}
        paths = [path for reader in readers for path in self._paths_into(reader)]
        if any(source == producer for source, _ in paths):
            owners = {owner for source, owner in paths if source == producer}
            if len(owners) > 1:  # views of a split's parts look alike, so assign them to the split
                owners = {producer}
        elif producer in readers:  # an operator that was split into parts, with a view between them
            owners = {producer}
        else:  # the producer may have been fused with a later call, such as an activation
            owners = {owner for source, owner in paths if source in (producers or {""})}
        return owners.pop() if len(owners) == 1 else ""

    def _paths_into(self, reader: str) -> Iterator[tuple[str, str]]:
        """For each input of `reader`, yield the call that computed it and the last view after that.

        If the float graph has no view there, lowering added one when it decomposed one of the two
        calls.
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

    def _split_call(self, producer: str, reader: str) -> str:
        """A matrix product of more than two dimensions is lowered with a view on each side."""
        products = [each for each in (producer, reader) if each and self._is_product(each)]
        return products[0] if len(products) == 1 else ""

    def _is_product(self, call: str) -> bool:
        return operators.category(self._calls[call].op) in ("matrix", "attention")
