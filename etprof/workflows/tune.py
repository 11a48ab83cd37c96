"""`etprof.sensitivity` and `etprof.tune`: what each module costs when quantized, and which to keep in float."""

import math
from typing import Any

from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.results.profile import Profile
from etprof.workflows.session import started


def tune(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    min_sqnr_db: float | None = 25,
    recipe: Any = "int8",
    backend: Any = None,
    calibration: Any = None,
    samples: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    metrics: Any = None,
) -> Profile:
    """The profile of the build that meets `min_sqnr_db` with the fewest MACs in float that the search can find.

    `summary["target_met"]` is judged on the runtime. `recipe` rebuilds the program, `trials` holds what was tried,
    and `sensitivity` what each module costs.
    """
    if min_sqnr_db is not None and (
        not isinstance(min_sqnr_db, int | float) or math.isnan(min_sqnr_db)
    ):
        raise EtprofError(
            "Reading the arguments",
            f"min_sqnr_db is {min_sqnr_db!r}",
            "a number of decibels, such as 25",
        )
    with started(
        8,
        args,
        kwargs,
        recipe=recipe,
        backend=backend,
        calibration=calibration,
        samples=samples,
        dynamic_shapes=dynamic_shapes,
        threads=threads,
        runs=runs,
        out=out,
        metrics=metrics,
    ) as request:
        from etprof.workflows import tuning

        return tuning.run(model, request, min_sqnr_db)


def sensitivity(model: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Profile:
    """The profile of the recipe as it is, with its `sensitivity` table filled. Takes the arguments of `tune`."""
    return tune(model, args, kwargs, **options, min_sqnr_db=None)
