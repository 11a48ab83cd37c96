import pytest

from etprof.search import benchmark, candidates


@pytest.fixture
def every_change_wins(monkeypatch):
    """Every candidate is timed as twice as fast as the best so far."""
    monkeypatch.setattr(candidates, "benchmark", lambda *_: benchmark.Outcome(1.0, 2.0, True))
