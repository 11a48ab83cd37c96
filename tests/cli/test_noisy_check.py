from dataclasses import replace

import handmade
import pytest

import etprof
from etprof.cli import main

STEADY = (10.0,) * 5


def timed(*samples):
    return etprof.Profile(replace(handmade.chain(), trace=None, eager=(), timings={"et": samples}))


@pytest.mark.parametrize(
    ("samples", "code", "words"),
    [
        ((40, 42, 60, 80, 94), 2, "CANNOT TELL"),  # +308% ± 542%
        ((13, 13, 14, 15, 16), 2, "CANNOT TELL"),  # +30% ± 32%
        ((10, 10, 30, 50, 64), 2, "CANNOT TELL"),  # +0% ± 542%
        ((10, 10, 11, 12, 13), 2, "CANNOT TELL"),  # +0% ± 32%, which could hide 25%
        ((10, 10, 10.5, 11, 11.5), 0, "Passed"),  # +0% ± 17%
        ((40, 40, 41, 42, 43), 1, "FAILED"),
    ],
)
def test_noise_is_never_a_pass_for_a_slowdown(samples, code, words, tmp_path, capsys):
    new, old = timed(*samples).save(tmp_path / "new.json"), timed(*STEADY).save(tmp_path / "o.json")
    assert main(["check", str(new), "--baseline", str(old), "--max-slowdown", "10"]) == code
    assert capsys.readouterr().out.startswith(words)
    verdict = etprof.check(new, old, max_slowdown=10)
    assert bool(verdict) == verdict.table["passed"].all() == (code == 0)


def test_an_undecided_check_fails_a_test_and_yields_to_a_limit_that_was_exceeded():
    noisy, old = timed(40, 42, 60, 80, 94), timed(*STEADY)
    with pytest.raises(AssertionError, match="CANNOT TELL"):
        etprof.check(noisy, old, max_slowdown=10).raise_if_failed()
    larger = etprof.Profile(replace(noisy.measurement, program=replace(old.program, bytes=10**6)))
    assert str(etprof.check(larger, old, max_slowdown=10, max_size_growth=1)).startswith("FAILED")
    assert etprof.check(noisy, noisy, max_slowdown=10)
