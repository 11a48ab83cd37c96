"""Times all the calls that one input makes of a part, and the code between the parts."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from etprof.errors import EtprofError, stage
from etprof.lowering.built_program import Built, Plan
from etprof.measure.phase import Phase
from etprof.measure.time import interleaving, pytorch_timing, timing_loop
from etprof.model import plain_model
from etprof.records.measurement import Samples
from etprof.scenarios.pipeline.application import Application, Site, intercepted
from etprof.scenarios.pipeline.exporting import Exported


def time_calls_of_other_sizes(exported: Exported, built: Built, plan: Plan) -> dict[str, Samples]:
    """By side, the milliseconds of the first input's calls together, in each run.

    It is empty if they all have the size of the profiled call, whose time then stands for each.
    """
    calls = exported.batches([call for call in exported.signature.calls if call.batch == 0])
    subject = exported.subject
    if all(batch.shapes() == subject.example.shapes() for batch in calls):
        return {}
    phases = [Phase("calls", "", calls)]
    pytorch = pytorch_timing.prepare([subject], phases)
    timed = timing_loop.time_phases({"only": built}, phases, plan, pytorch)["only"]
    if isinstance(timed, EtprofError):
        raise timed
    measurement = timed.phases[0].measurement
    traced = (
        {"et": measurement.trace.totals} if measurement.trace and not built.is_simulated else {}
    )
    return traced | measurement.timings


def time_the_rest(application: Application, parts: Iterable[Site], plan: Plan) -> Samples:
    """The milliseconds of the first input that are spent outside the parts, in each run."""
    in_parts_ms: list[float] = []

    def timed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return function(*args, **kwargs)
        finally:
            in_parts_ms[-1] += (time.perf_counter_ns() - start) / 1e6

    def prepare_run() -> pytorch_timing.Calls:
        application.reset()
        stack.enter_context(intercepted(dict.fromkeys(parts, timed)))
        in_parts_ms.append(0.0)
        return [[application.prepare(application.batches[0])]]

    advice = "check that your code can run more than once"
    with ExitStack() as stack, stage(plain_model.RUNNING, advice):
        timer = pytorch_timing.timer_of_calls(prepare_run, reset=stack.close)
        count = plan.runs or interleaving.default_runs(timer(1)[0][0][0])
        runs = timer(count)
    return tuple(run[0][0] - parts_ms for run, parts_ms in zip(runs, in_parts_ms[-count:]))
