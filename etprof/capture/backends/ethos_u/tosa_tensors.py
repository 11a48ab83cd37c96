"""Which call of the float model each tensor of a TOSA graph belongs to, and what it is to that call."""

from collections import defaultdict
from dataclasses import dataclass

from etprof.capture.backends.ethos_u import tosa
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


def owners(block: tosa.Block, makers: dict[str, Call]) -> dict[str, Owner]:
    """By tensor name. `makers` holds the call that Arm's lowering names for each."""
    by_result = {operator.result: operator for operator in block.operators}
    readers: dict[str, list[str]] = defaultdict(list)
    for operator in block.operators:
        for name in operator.inputs:
            readers[name].append(operator.result)
    layout = _layout(block, makers, readers)

    def served(name: str, forward: bool) -> Call | None:
        """Passes move a transpose far from the layer that it was made for, so only its place in the graph counts."""
        while name in by_result and (name in layout or by_result[name].code == tosa.RESHAPE):
            name = next(iter(readers[name] if forward else by_result[name].inputs), "")
        return makers.get(name)

    working = [name for name in by_result if name in makers and name not in layout]
    found = {name: Owner(makers[name], "inner") for name in working}
    for name in {makers[name].id: name for name in working}.values():
        found[name] = Owner(makers[name], "output")
    found |= {
        name: Owner(served(name, True) or served(name, False), "transposed") for name in layout
    }
    return found | dict.fromkeys(block.inputs, Owner(None, "input"))


def _layout(block: tosa.Block, makers: dict[str, Call], readers: dict[str, list[str]]) -> set[str]:
    """The results of transposes that the lowering added. For a U55 it cuts a large one into slices, and joins them."""

    def added(name: str) -> bool:
        return name not in makers or makers[name].op not in PERMUTES

    layout = {
        each.result
        for each in block.operators
        if each.code == tosa.TRANSPOSE and added(each.result)
    }

    def part(name: str, others: list[str]) -> bool:
        return bool(others) and all(
            other in layout and makers.get(other) is makers.get(name) for other in others
        )

    for each in reversed(block.operators):
        if each.code == tosa.SLICE and part(each.result, readers[each.result]):
            layout.add(each.result)
    for each in block.operators:
        if each.code == tosa.CONCAT and part(each.result, list(each.inputs)):
            layout.add(each.result)
    return layout
