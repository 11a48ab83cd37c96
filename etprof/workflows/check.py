"""`etprof.check`: did this change make the program worse?"""

from numbers import Real

from etprof.analysis.check.changes import FIGURES, Changes
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.results.check import CheckResult
from etprof.results.comparison import profile_of
from etprof.results.profile import Profile


def check(
    new: Profile | FilePath,
    baseline: Profile | FilePath,
    *,
    max_slowdown: float | None = None,
    max_sqnr_drop: float | None = None,
    max_size_growth: float | None = None,
    max_memory_growth: float | None = None,
    max_cycles_growth: float | None = None,
    max_sram_growth: float | None = None,
) -> CheckResult:
    """Hold a profile against a baseline. `max_sqnr_drop` is in dB, and the other limits are in percent.

    The verdict is true if every limit held. A limit on a figure that either profile lacks raises `EtprofError`.
    """
    given = (
        max_slowdown,
        max_sqnr_drop,
        max_size_growth,
        max_memory_growth,
        max_cycles_growth,
        max_sram_growth,
    )
    limits = {name: limit for name, limit in zip(FIGURES, given) if limit is not None}
    if not limits:
        raise EtprofError(
            "Reading the arguments", "no limit was given", f"at least one of {', '.join(FIGURES)}"
        )
    for name, limit in limits.items():
        if isinstance(limit, bool) or not isinstance(limit, Real) or not limit >= 0:
            raise EtprofError("Reading the arguments", f"{name} is {limit!r}", "a number from 0")
    changes = Changes(profile_of(new), profile_of(baseline))
    return CheckResult(
        [(changes.of(FIGURES[name]), float(limit)) for name, limit in limits.items()],
        changes.notes(),
    )
