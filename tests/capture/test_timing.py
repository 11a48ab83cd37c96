import pytest

from etprof import EtprofError
from etprof.capture import timing


@pytest.mark.parametrize("runs", [1, 5, 17, 50, 200, 1000, timing.MAX_RUNS])
def test_every_timer_gets_all_its_runs(runs):
    times, _ = timing.take_turns(dict.fromkeys("ab", lambda count: [1.0] * count), runs, threads=1)
    assert [len(each) for each in times.values()] == [runs, runs]


@pytest.mark.parametrize("runs", [50, 200, 1000])
def test_a_slow_spell_falls_on_both_sides_alike(runs):
    clock = iter(range(2 * runs))

    def timer(count):
        return [2.0 if next(clock) < 0.1 * runs + 10 else 1.0 for _ in range(count)]

    times, _ = timing.take_turns({"a": timer, "b": timer}, runs, threads=1)
    assert abs(times["a"].count(2.0) - times["b"].count(2.0)) <= 5


def test_a_timer_that_fails_is_not_asked_again_and_costs_the_others_nothing():
    asked = []

    def failing(count):
        asked.append(count)
        raise EtprofError("Running", "it broke")

    times, failures = timing.take_turns({"bad": failing, "good": lambda n: [1.0] * n}, 9, threads=1)
    assert (times, list(failures), asked) == ({"good": [1.0] * 9}, ["bad"], [3])


@pytest.mark.parametrize(("ms", "runs"), [(0, 50), (40, 50), (100, 20), (400, 5), (9000, 5)])
def test_the_default_number_of_runs(ms, runs):
    assert timing.default_runs(ms) == runs
