"""The verdict of `etprof.check`."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd

from etprof.analysis.check.changes import Change

_COLUMNS = ["baseline", "new", "change", "noise"]


class Verdict:
    """True if every limit held. Its text says what changed, and in which layers."""

    def __init__(self, judged: Sequence[tuple[Change, float]], notes: Sequence[str]) -> None:
        self._judged = sorted(judged, key=lambda each: not each[0].exceeds(each[1]))
        self.passed = not any(change.exceeds(limit) for change, limit in judged)
        self.notes = [*notes, *(change.remark for change, _ in judged if change.remark)]

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row a limit, those that failed first. `change` is positive for the worse, in dB or percent."""
        rows = [
            {column: getattr(change, column) for column in _COLUMNS}
            | {"limit": limit, "passed": not change.exceeds(limit)}
            for change, limit in self._judged
        ]
        return pd.DataFrame(
            rows, pd.Index([change.figure for change, _ in self._judged], name="figure")
        )

    @cached_property
    def layers(self) -> pd.DataFrame:
        """The layers that changed, by figure and worst first."""
        rows = [
            (layer, change.figure, part)
            for change, _ in self._judged
            for layer, part in change.layers.items()
        ]
        return pd.DataFrame(rows, columns=["layer", "figure", "change"])

    def raise_if_failed(self) -> None:
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.passed:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        from etprof.views.comparison import check

        return check.text(self._judged, self.notes)
