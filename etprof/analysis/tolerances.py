"""`etprof.tolerances`: could a test's `atol` and `rtol` be tighter?"""

import math
from numbers import Real
from typing import Any

import pandas as pd

from etprof.analysis.metrics import TOLERANCE_MARGIN
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError

_STAGE = "Judging the tolerances"


def tolerances(profile: Tables, *, atol: float, rtol: float) -> pd.DataFrame:
    """For each output: whether the `atol` and `rtol` of a test could be tightened, and a pair that passes.

    The pair passes `torch.testing.assert_close(actual, reference)` on the profile's samples, with a margin of 25%.
    Where `can_tighten` is true, neither of its numbers is above the present one.
    """
    for name, value in (("atol", atol), ("rtol", rtol)):
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
            raise EtprofError(_STAGE, f"{name} is {value!r}", "a finite number from 0")
    if not isinstance(profile, Tables):
        raise EtprofError(
            _STAGE,
            f"it takes a profile, not a {type(profile).__name__}",
            "etprof.profile or etprof.load",
        )
    if not profile.measurement.outputs:
        raise EtprofError(_STAGE, "this profile has no errors", "profile with the float model")
    rows = [
        {"output": each.name} | _judged(each.metrics, atol, rtol)
        for each in profile.measurement.outputs
    ]
    return pd.DataFrame(rows).set_index("output")


def _judged(metrics: dict[str, float], atol: float, rtol: float) -> dict[str, Any]:
    safe_atol, safe_rtol = metrics.get("atol", math.nan), metrics.get("rtol", math.nan)
    if math.isnan(safe_atol + safe_rtol):
        advice = "No tolerance can be suggested: the output is empty, or has NaN or infinity on one side only."
        return {"can_tighten": False, "atol": math.nan, "rtol": math.nan, "advice": advice}
    # The suggested pair passes, and so does the largest error as atol alone. So does every pair between those two.
    weight = min(rtol / safe_rtol, 1) if safe_rtol else 1
    least = (
        weight * safe_atol + (1 - weight) * TOLERANCE_MARGIN * metrics["max_abs_error"],
        min(rtol, safe_rtol),
    )
    pair = tuple(map(_rounded_up, least))
    if least[0] > atol:
        pair = _rounded_up(safe_atol), _rounded_up(safe_rtol)
        advice = "The present pair may fail, or has little margin. atol={:g}, rtol={:g} passes."
        return {
            "can_tighten": False,
            "atol": pair[0],
            "rtol": pair[1],
            "advice": advice.format(*pair),
        }
    pair = min(pair[0], atol), min(pair[1], rtol)
    tighter = pair != (atol, rtol)
    advice = (
        "Tighten to atol={:g}, rtol={:g}.".format(*pair)
        if tighter
        else "The present pair is as tight as is safe."
    )
    return {"can_tighten": tighter, "atol": pair[0], "rtol": pair[1], "advice": advice}


def _rounded_up(value: float) -> float:
    """To two digits, which people can copy."""
    near = float(f"{value:.1e}")
    return (
        near if near >= value else float(f"{near + 10 ** (math.floor(math.log10(value)) - 1):.1e}")
    )
