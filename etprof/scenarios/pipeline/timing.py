"""Times all the calls that one input makes of a part, and the user's code as a whole."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from etprof.errors import EtprofError, stage
from etprof.lowering.built_program import Built, Plan
from etprof.measure.phase import Phase
from etprof.measure.time import interleaving, pytorch_timing, timing_loop
from etprof.model import plain_model
from etprof.records.measurement import Samples
from etprof.records.pipeline import REST
from etprof.scenarios.pipeline.application import Application, Site, intercepted
from etprof.scenarios.pipeline.exporting import Exported


def time_calls_of_other_sizes(exported: Exported, built: Built, plan: Plan) -> Samples:
    """The runtime's milliseconds for the first input's calls together, in each run.

    It is empty if they all have the size of the profiled call, whose time then stands for each.
    A backend's estimate is only ever of that call.
    """
    calls = exported.batches([call for call in exported.signature.calls if call.batch == 0])
    shapes = exported.subject.example.shapes()
    if built.is_simulated or all(batch.shapes() == shapes for batch in calls):
        return ()
    phases = [Phase("calls", "", calls)]
    timed = timing_loop.time_phases({"only": built}, phases, plan, None)["only"]
    if isinstance(timed, EtprofError):
        raise timed
    measurement = timed.phases[0].measurement
    return measurement.timings.get("et") or (measurement.trace.totals if measurement.trace else ())


def time_in_pytorch(
    application: Application, parts: Collection[Site], plan: Plan
) -> dict[str, Samples]:
    """The first input's milliseconds in each run in PyTorch: by part, and outside the parts."""
    in_parts: list[dict[str, float]] = []  # for each run, including those that only warm up

    def timed(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return function(*args, **kwargs)
        finally:
            in_parts[-1][name] += (time.perf_counter_ns() - start) / 1e6

    def prepare_run() -> pytorch_timing.Calls:
        application.reset()
        stack.enter_context(intercepted({site: partial(timed, site.name) for site in parts}))
        in_parts.append({site.name: 0.0 for site in parts})
        return [[application.prepare(application.batches[0])]]

    advice = "check that your code can run more than once"
    with ExitStack() as stack, stage(plain_model.RUNNING, advice):
        timer = pytorch_timing.timer_of_calls(prepare_run, reset=stack.close)
        count = plan.runs or interleaving.default_runs(timer(1)[0][0][0])
        totals = [run[0][0] for run in timer(count)]
    runs = [own | {REST: ms - sum(own.values())} for own, ms in zip(in_parts[-count:], totals)]
    return {name: tuple(run[name] for run in runs) for name in runs[0]}
