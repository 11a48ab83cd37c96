"""How one program's time changes with its thread count or its input size."""

from collections.abc import Mapping

from etprof.analysis.comparison.scaling.sizes import SizeScaling
from etprof.analysis.comparison.scaling.threads import ThreadScaling
from etprof.analysis.tables import Tables
from etprof.records.measurement import THREADS

Scaling = SizeScaling | ThreadScaling


def scaling_of(variants: Mapping[str, Tables]) -> Scaling | None:
    """None unless the variants all come from one call of `compare` with `threads` or `inputs`."""
    marks = {each.measurement.varied for each in variants.values()}
    varied = marks.pop() if len(marks) == 1 else None
    if varied is None:
        return None
    return ThreadScaling(variants) if varied.argument == THREADS else SizeScaling(variants)
