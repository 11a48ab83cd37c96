"""Times a fixed workload between a program's runs, so that `check` knows the machine's speed."""

from dataclasses import replace

from etprof.devices.session import Session
from etprof.records.measurement import FixedWorkload

_BUDGET_MS = 250  # roughly how long all the samples for one program may take
_FEWEST_SAMPLES = 5  # per turn, since fewer samples give no useful spread


class FixedWorkloadTimer:
    """A timer that keeps its times in `result`. `runs` is the program's total number of runs."""

    def __init__(self, session: Session, runs: int) -> None:
        self._session = session
        self._longest_ms = _BUDGET_MS / max(runs, _FEWEST_SAMPLES)
        self.result: FixedWorkload | None = None

    def __call__(self, count: int) -> None:
        turn = self._session.time_fixed_workload(max(count, _FEWEST_SAMPLES), self._longest_ms)
        if turn and self.result:
            turn = replace(turn, durations=self.result.durations + turn.durations)
        self.result = turn
