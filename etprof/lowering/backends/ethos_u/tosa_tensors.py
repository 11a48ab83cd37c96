"""Matches each tensor of a TOSA graph with the call of the float model that it belongs to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from etprof.lowering.backends.ethos_u import tosa
from etprof.records.graph import Call

PERMUTES = {
    "permute",
    "transpose",
    "t",
    "movedim",
    "swapaxes",
    "numpy_T",
    "mT",
    "pixel_shuffle",
    "pixel_unshuffle",
}


@dataclass(frozen=True)
class Owner:
    call: Call | None
    role: str  # as in `PeakTensor`

    @property
    def call_id(self) -> str:
        return self.call.id if self.call else ""


def owners(block: tosa.Block, makers: dict[str, Call]) -> dict[str, Owner]:
    """Each tensor's owner. `makers` has the call that each tensor was lowered from."""
    by_result = {operator.result: operator for operator in block.operators}
    readers: dict[str, list[str]] = defaultdict(list)
    for operator in block.operators:
        for name in operator.inputs:
            readers[name].append(operator.result)
    layout = _added_transposes(block, makers, readers)

    def nearest_layer(name: str, forward: bool) -> Call | None:
        """Passes move a transpose far from the layer that needed it, so take the nearest one."""
        while name in by_result and (name in layout or by_result[name].code == tosa.RESHAPE):
            neighbours = readers[name] if forward else by_result[name].inputs
            name = next(iter(neighbours), "")
        return makers.get(name)

    working = [name for name in by_result if name in makers and name not in layout]
    found = {name: Owner(makers[name], "inner") for name in working}
    last_of_call = {makers[name].id: name for name in working}
    for name in last_of_call.values():
        found[name] = Owner(makers[name], "output")
    for name in layout:
        call = nearest_layer(name, forward=True) or nearest_layer(name, forward=False)
        found[name] = Owner(call, "transposed")
    return found | dict.fromkeys(block.inputs, Owner(None, "input"))


def _added_transposes(
    block: tosa.Block, makers: dict[str, Call], readers: dict[str, list[str]]
) -> set[str]:
    """The results of transposes that the lowering added.

    For a U55, the lowering cuts a large transpose into slices and concatenates the results. Those
    operators count too.
    """
    layout = set()
    for each in block.operators:
        is_the_models = each.result in makers and makers[each.result].op in PERMUTES
        if each.code == tosa.TRANSPOSE and not is_the_models:
            layout.add(each.result)

    def add_if_part_of(name: str, others: Sequence[str]) -> None:
        if others and all(n in layout and makers.get(n) is makers.get(name) for n in others):
            layout.add(name)

    for each in reversed(block.operators):
        if each.code == tosa.SLICE:
            add_if_part_of(each.result, readers[each.result])
    for each in block.operators:
        if each.code == tosa.CONCAT:
            add_if_part_of(each.result, each.inputs)
    return layout
