"""`etprof.check`: did this change make the program worse?"""

from numbers import Real

from etprof.analysis.check.changes import FIGURES, Changes
from etprof.analysis.check.generation import KL, GenerationChanges
from etprof.analysis.check.pipeline import PipelineChanges
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.results.check import CheckResult
from etprof.results.comparison import result_of
from etprof.results.generation import Generation
from etprof.results.pipeline import Pipeline
from etprof.results.profile import Profile


def check(
    new: Profile | Generation | Pipeline | FilePath,
    baseline: Profile | Generation | Pipeline | FilePath,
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
    """Check a profile for regressions against a baseline. The result is true if it passes.

    A limit on a figure that either profile lacks raises `EtprofError`. A new profile with NaN in
    an output fails, whatever the limits.

    Args:
        new: The `Profile`, `Generation` or `Pipeline` to judge, or the path of a saved one.
        baseline: The profile to compare it with, or the path of a saved one.
        max_slowdown: The allowed slowdown in percent, beyond timing noise. For a language model, it
            applies to both the time per token and the time to the first token.
        max_sqnr_drop: The allowed drop in any output's SQNR, in decibels. For a pipeline, it
            applies to the final result and to each part.
        max_size_growth: The allowed growth of the .pte, in percent.
        max_memory_growth: The allowed growth of the planned arena, in percent.
        max_cycles_growth: The allowed growth in cycles (from an estimate or a dump), in percent.
        max_sram_growth: The allowed growth of an NPU's peak SRAM, in percent.
        max_rss_growth: The allowed growth of the measured peak memory, in percent.
        max_kl_rise: The allowed rise in a language model's KL divergence, in nats per token.

    Example:
        >>> etprof.check(etprof.profile(model, x), "main.json", max_slowdown=10).raise_if_failed()
    """
    given = locals()
    limits = {name: given[name] for name in FIGURES if given[name] is not None}
    if not limits:
        advice = f"at least one of {', '.join(FIGURES)}"
        raise EtprofError("Reading the arguments", "no limit was given", advice)
    for name, limit in limits.items():
        if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) >= 0:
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
    if isinstance(now, Pipeline) and isinstance(was, Pipeline):
        changes: Changes | PipelineChanges = PipelineChanges(now, was)
    elif isinstance(now, Pipeline) or isinstance(was, Pipeline):
        cause = "only one of the two is a result of profile_pipeline"
        raise EtprofError("Checking", cause, "two pipelines, or one part, as in run['head']")
    else:
        changes = Changes(now, was)
    judged = [(changes.of(name, limit), limit) for name, limit in wanted.items()]
    judged += [(each, 0) for each in changes.non_finite()]
    return CheckResult(judged, changes.notes())
