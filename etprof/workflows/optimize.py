"""`etprof.optimize`: searches for the best program within the user's limits."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.goal import FLOAT_MACS, SQNR, Goal
from etprof.records.values import takes_numpy_numbers
from etprof.results.profile import Profile
from etprof.search import goal as goals
from etprof.search import goal_arguments
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, check_target, name_metrics, start


class _Default(int):
    """A default value, which can be told apart from the same number given by the user."""


_LOSSLESS_DB = _Default(80)


@takes_numpy_numbers
def optimize(
    model: arguments.FloatModel,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    *,
    minimize: str = "time",
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    min_sqnr_db: float = _LOSSLESS_DB,
    time_limit_s: float | None = None,
    recipe: arguments.RecipeChoice = None,
    backend: arguments.BackendChoice = None,
    calibration: arguments.Batches = None,
    samples: arguments.Batches = None,
    dynamic_shapes: arguments.Shapes = None,
    method: str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    metrics: arguments.Metrics = None,
    class_scores: arguments.ClassScores = None,
    device: Device | str | None = None,
) -> Profile:
    """Find the fastest, smallest or leanest program that stays within your limits.

    It tries graph rewrites, corrections and a number format for each layer, and works around layers
    that the backend cannot build or computes wrongly. The limits are confirmed on the runtime. In
    the result, `summary["target_met"]` says whether they hold, `recipe` rebuilds the program,
    `trials` lists what was tried, and `candidates` compares every program that was built. Stop
    (Ctrl-C) returns the best so far.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, or the path of a .pt2.
        args: The example input, which is used for timing: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        minimize: "time", "size" or "memory".
        at_least: Lower limits, by name: a column of `outputs`, one of `metrics`, or a figure of
            `summary`, as in {"top1_agreement": 0.99}. Every output must meet them.
        at_most: Upper limits, in the same way, as in {"et_ms": 20}.
        min_sqnr_db: Short for `at_least={"sqnr_db": ...}`. The default allows only rounding
            error, and so no other number format. Any other limit on accuracy replaces it.
        time_limit_s: Seconds after which the search ends with the best so far. The starting point
            and fp32 are always built, and a short timing of the candidates follows.
        recipe: The starting point. The default is "fp32".
        backend: "xnnpack" (the default), or any other whose programs run here or on `device`. One
            whose times are estimates, such as an Ethos-U, cannot minimize "time".
        calibration: Batches that set the quantization ranges, and that the search uses.
        samples: Held-out batches to confirm the limits on. The default is those of `calibration`
            that the search does not use.
        dynamic_shapes: As for `torch.export.export`.
        method: The method of the module to use in place of `forward`, such as "encode".
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many runs to time. By default, as many as the medians need, up to 50.
        out: A folder that keeps the chosen build's files, and a list of the trials that is
            written as each one ends. The default is a temporary one.
        metrics: Functions of (reference, actual) numpy arrays, or of (reference, actual, label), by
            name. Each becomes a column of `outputs`, with its mean over the samples.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        device: Where the programs are timed: an address such as "ssh://pi@board", or an
            `etprof.Device`. The default is this machine.

    Example:
        >>> best = etprof.optimize(model, x, calibration=batches, min_sqnr_db=25, minimize="size")
        >>> best.summary["target_met"], best.recipe, best.candidates
    """
    request = Request.from_arguments(locals())
    goal_arguments.check_time_limit(time_limit_s)
    own_metrics = name_metrics(metrics)
    for name in own_metrics:
        if name in goals.SUMMARY_FIGURES:
            cause = f"the metric {name!r} has the name of a figure of `summary`"
            raise EtprofError(goal_arguments.STAGE, cause, "another name")
    known = [*own_metrics, *goals.OUTPUT_FIGURES, *goals.SUMMARY_FIGURES]
    goal = goal_arguments.read_goal(minimize, at_least, at_most, known)
    if min_sqnr_db is not _LOSSLESS_DB or not goals.limits_accuracy(goal):
        check_target(min_sqnr_db)
        least_db = max(float(min_sqnr_db), goal.min_sqnr_db)
        goal = replace(goal, at_least=goal.at_least | {SQNR: least_db})
    return search_for(model, request, goal, time_limit_s)


def search_for(
    model: arguments.FloatModel, request: Request, goal: Goal, time_limit_s: float | None = None
) -> Profile:
    deadline = time.monotonic() + (time_limit_s or math.inf)
    steps = 8 if goal.minimize == FLOAT_MACS else 24
    with start(request, steps) as plan, ExitStack() as stack:
        from etprof.search.conclusion import named_candidates
        from etprof.search.run import run_search
        from etprof.workflows.setup import preparation

        search = preparation.prepare_search(model, request, goal, plan, stack)
        search.deadline = deadline
        best = run_search(search, request.out)
        candidates = named_candidates(search)
    files = {name: each.built.artifacts for name, each in candidates.items() if each.built}
    return Profile(best.measurement, best.artifacts, files)
