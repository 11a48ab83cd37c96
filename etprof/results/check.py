"""The result of `etprof.check`."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd

from etprof.analysis.check.changes import PASSED, UNDECIDED, Change

_COLUMNS = ["baseline", "new", "change", "noise"]


class CheckResult:
    """A regression check's result, which is true if every limit was met.

    Printing it shows what changed, and in which layers. `passed` is the outcome as a bool.
    `undecided` is true if no limit was exceeded but the times are too noisy to be sure, which does
    not count as a pass. `notes` lists anything that makes the result less reliable.
    """

    def __init__(self, judged: Sequence[tuple[Change, float]], notes: Sequence[str]) -> None:
        self._judged = sorted(judged, key=lambda pair: -Change.outcome(*pair))  # failures first
        worst = max(change.outcome(limit) for change, limit in judged)
        self.passed, self.undecided = worst == PASSED, worst == UNDECIDED
        self.notes = [*notes, *(change.remark for change, _ in judged if change.remark)]

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each limit, with the failures first.

        A positive `change` is a regression. It is in dB for SQNR, in nats for KL, and otherwise in
        percent.
        """
        rows = []
        for change, limit in self._judged:
            row = {column: getattr(change, column) for column in _COLUMNS}
            rows.append(row | {"limit": limit, "passed": change.outcome(limit) == PASSED})
        figures = [change.figure for change, _ in self._judged]
        return pd.DataFrame(rows, pd.Index(figures, name="figure"))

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
        """Raise an `AssertionError` with this result's text, unless every limit was met."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.passed:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        from etprof.views.comparison import check

        return check.text(self._judged, self.notes)
