"""`etprof.tolerances`: could a test's `atol` and `rtol` be tighter?"""

import math
from numbers import Real
from typing import NamedTuple

import pandas as pd

from etprof.analysis.accuracy.metrics import TOLERANCE_MARGIN
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError

_STAGE = "Judging the tolerances"


def tolerances(profile: Tables, *, atol: float, rtol: float) -> pd.DataFrame:
    """Report whether each output's test tolerances could be tightened, and suggest a pair.

    The pair passes `torch.testing.assert_close(actual, reference)` on the profile's samples, with
    a margin of 25%. Where `can_tighten` is true, neither of its numbers is above the present one.

    Args:
        profile: A profile with errors, from `etprof.profile` or `etprof.load`.
        atol: The absolute tolerance that the test has now.
        rtol: The relative tolerance that the test has now.

    Example:
        etprof.tolerances(profile, atol=1e-3, rtol=1e-3)["advice"]
    """
    for name, value in (("atol", atol), ("rtol", rtol)):
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
            raise EtprofError(_STAGE, f"{name} is {value!r}", "a finite number, 0 or greater")
    if not isinstance(profile, Tables):
        cause = f"it takes a profile, not a {type(profile).__name__}"
        raise EtprofError(_STAGE, cause, "etprof.profile or etprof.load")
    if not profile.measurement.outputs:
        raise EtprofError(
            _STAGE, "this profile has no error measurements", "profile with the float model"
        )
    rows = {each.name: _judge(each.metrics, atol, rtol) for each in profile.measurement.outputs}
    return pd.DataFrame(rows.values(), pd.Index(rows, name="output"))


class _Judgement(NamedTuple):
    can_tighten: bool
    atol: float
    rtol: float
    advice: str


def _judge(metrics: dict[str, float], atol: float, rtol: float) -> _Judgement:
    safe_atol, safe_rtol = metrics.get("atol", math.nan), metrics.get("rtol", math.nan)
    if math.isnan(safe_atol + safe_rtol):
        advice = (
            "No tolerance can be suggested: the output is empty, or has NaN or infinity on one "
            "side only."
        )
        return _Judgement(False, math.nan, math.nan, advice)

    # Two pairs are known to pass: the suggested one, and the largest error as atol with an rtol of
    # 0. Any pair interpolated between them passes too.
    weight = min(rtol / safe_rtol, 1) if safe_rtol else 1
    least_atol = weight * safe_atol + (1 - weight) * TOLERANCE_MARGIN * metrics["max_abs_error"]
    if least_atol > atol:
        atol, rtol = round_up(safe_atol), round_up(safe_rtol)
        advice = (
            f"The present pair may fail, or has little margin. atol={atol:g}, rtol={rtol:g} passes."
        )
        return _Judgement(False, atol, rtol, advice)

    new_atol, new_rtol = min(round_up(least_atol), atol), min(round_up(safe_rtol), rtol)
    if (new_atol, new_rtol) == (atol, rtol):
        return _Judgement(False, atol, rtol, "The present pair is as tight as is safe.")
    advice = f"Tighten to atol={new_atol:g}, rtol={new_rtol:g}."
    return _Judgement(True, new_atol, new_rtol, advice)


def round_up(value: float) -> float:
    """Round up to two significant digits, so that the number is easy to copy."""
    near = float(f"{value:.1e}")
    if near >= value:
        return near
    last_digit = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{near + last_digit:.1e}")
