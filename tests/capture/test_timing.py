import pytest

from etprof.capture import timing


@pytest.mark.parametrize("runs", [1, 5, 17, 50, 200, 1000, timing.MAX_RUNS])
def test_every_timer_gets_all_its_runs(runs):
    times = timing.in_turns(dict.fromkeys("ab", lambda count: [1.0] * count), runs, threads=1)
    assert [len(each) for each in times.values()] == [runs, runs]


@pytest.mark.parametrize("runs", [50, 200, 1000])
def test_a_slow_spell_falls_on_both_sides_alike(runs):
    clock = iter(range(2 * runs))

    def timer(count):
        return [2.0 if next(clock) < 0.1 * runs + 10 else 1.0 for _ in range(count)]

    times = timing.in_turns({"a": timer, "b": timer}, runs, threads=1)
    assert abs(times["a"].count(2.0) - times["b"].count(2.0)) <= 5
