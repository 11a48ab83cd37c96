"""`etprof.check`: did this change make the program worse?"""

from numbers import Real

from etprof.analysis.check.changes import FIGURES, Changes
from etprof.analysis.check.generation import KL, GenerationChanges
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.results.check import CheckResult
from etprof.results.comparison import result_of
from etprof.results.generation import Generation
from etprof.results.profile import Profile


def check(
    new: Profile | Generation | FilePath,
    baseline: Profile | Generation | FilePath,
    *,
    max_slowdown: float | None = None,
    max_sqnr_drop: float | None = None,
    max_size_growth: float | None = None,
    max_memory_growth: float | None = None,
    max_cycles_growth: float | None = None,
    max_sram_growth: float | None = None,
    max_rss_growth: float | None = None,
    max_kl_rise: float | None = None,
) -> CheckResult:
    """Hold a profile against a baseline. The result is true if every limit held.

    A limit on a figure that either profile lacks raises `EtprofError`. A new profile with NaN in
    an output fails, whatever the limits.

    Args:
        new: The profile or the language model's `Generation` to judge, or the path of a saved one.
        baseline: The profile to hold it against, or the path of a saved one.
        max_slowdown: In percent of the time, beyond the machine's noise. Of a language model, it
            holds both the time a token and the time to the first.
        max_sqnr_drop: In decibels, of any output.
        max_size_growth: In percent of the .pte.
        max_memory_growth: In percent of the planned arena.
        max_cycles_growth: In percent of the cycles, of an estimate or a dump.
        max_sram_growth: In percent of an NPU's peak SRAM.
        max_rss_growth: In percent of `peak_rss_bytes`, the memory that the program really takes.
        max_kl_rise: In nats a token, of a language model's KL divergence from float.

    Example:
        >>> etprof.check(etprof.profile(model, x), "main.json", max_slowdown=10).raise_if_failed()
    """
    given = {
        "max_slowdown": max_slowdown,
        "max_sqnr_drop": max_sqnr_drop,
        "max_size_growth": max_size_growth,
        "max_memory_growth": max_memory_growth,
        "max_cycles_growth": max_cycles_growth,
        "max_sram_growth": max_sram_growth,
        "max_rss_growth": max_rss_growth,
        "max_kl_rise": max_kl_rise,
    }
    limits = {name: limit for name, limit in given.items() if limit is not None}
    if not limits:
        advice = f"at least one of {', '.join(given)}"
        raise EtprofError("Reading the arguments", "no limit was given", advice)
    for name, limit in limits.items():
        if isinstance(limit, bool) or not isinstance(limit, Real) or not limit >= 0:
            raise EtprofError("Reading the arguments", f"{name} is {limit!r}", "a number from 0")
    wanted = {FIGURES[name]: float(limit) for name, limit in limits.items()}
    now, was = result_of(new), result_of(baseline)
    if isinstance(now, Generation) and isinstance(was, Generation):
        both = GenerationChanges(now, was)
        judged = [(each, limit) for name, limit in wanted.items() for each in both.of(name, limit)]
        judged += [(each, 0) for each in both.non_finite()]
        return CheckResult(judged, both.notes())
    if isinstance(now, Generation) or isinstance(was, Generation) or KL in wanted:
        cause = "a language model's limits need a Generation on both sides"
        raise EtprofError("Checking", cause, "results of etprof.profile_generation for both")
    changes = Changes(now, was)
    judged = [(changes.of(name, limit), limit) for name, limit in wanted.items()]
    judged += [(each, 0) for each in changes.non_finite()]
    return CheckResult(judged, changes.notes())
