"""Corrections: changes to the weights, after which the same number format loses less.

To add one that keeps the float function, write an `apply(float_graph, batches)` that returns
whether it changed anything. Then add an entry to `CORRECTIONS`, and a row to docs/cures.md.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from etprof.errors import EtprofError
from etprof.lowering.corrections import equalize, rotate
from etprof.lowering.corrections.float_graph import FloatGraph
from etprof.model.inputs import Batch

EQUALIZE, ROTATE, GPTQ = "equalize", "rotate", "gptq"


@dataclass(frozen=True)
class Correction:
    # Changes the float weights, and keeps the function. None if it changes how they are rounded.
    apply: Callable[[FloatGraph, Iterable[Batch]], bool] | None
    needs_data: bool


# Corrections are applied in this order, whatever their order in the recipe.
CORRECTIONS = {
    ROTATE: Correction(rotate.apply, needs_data=False),
    EQUALIZE: Correction(equalize.apply, needs_data=True),
    GPTQ: Correction(None, needs_data=True),
}


def check_names(names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in CORRECTIONS:
            advice = f"one of {', '.join(CORRECTIONS)}"
            raise EtprofError("Choosing the recipe", f"there is no correction {name!r}", advice)


def that_change_floats(names: Collection[str]) -> tuple[str, ...]:
    """Those of `names` that change the float weights, in the order in which they are applied."""
    return tuple(name for name, each in CORRECTIONS.items() if name in names and each.apply)
