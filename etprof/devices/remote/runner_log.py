"""Parses `executor_runner`'s log for the time of each run and the reason for a failure.

A Release build logs nothing unless logging is turned on. Other builds log to stderr, or to logcat
if they use ExecuTorch's android preset.
"""

import re

from etprof.devices.process import with_stderr
from etprof.errors import EtprofError
from etprof.records.program import Method

BUILD_ADVICE = (
    "build it with cmake -DEXECUTORCH_BUILD_EXECUTOR_RUNNER=ON "
    "-DEXECUTORCH_BUILD_EXTENSION_EVALUE_UTIL=ON -DEXECUTORCH_BUILD_XNNPACK=ON "
    "-DEXECUTORCH_BUILD_KERNELS_OPTIMIZED=ON -DEXECUTORCH_BUILD_KERNELS_QUANTIZED=ON "
    "-DEXECUTORCH_BUILD_DEVTOOLS=ON -DEXECUTORCH_ENABLE_EVENT_TRACER=ON "
    "-DEXECUTORCH_ENABLE_LOGGING=ON"
)

_RUN = re.compile(r"Iteration (\d+) of \d+: ([\d.]+) ms")
_LINE_TAG = re.compile(r"executorch:|/ExecuTorch:")  # on stderr, and in logcat
_POOL_IS_FULL = "Memory allocation failed"  # from runtime/core/memory_allocator.h
_RUNNER_SOURCE = "examples/portable/executor_runner/executor_runner.cpp"


def run_times(log: str, runs: int) -> list[float]:
    """The milliseconds of the last `runs` runs. The first run is a warm-up, and never counts."""
    return [float(ms) for number, ms in _RUN.findall(log) if number != "1"][-runs:]


def explain_failure(ending: str, log: str, method: Method, address: str) -> EtprofError:
    """Build the error for a failed runner. `ending` says how it ended, such as "SIGABRT"."""
    cause = f"the runner failed ({ending})"
    delegates = sorted({each.name for each in method.instructions if each.delegated})
    needs = " and ".join([*delegates, "the program's operators"])
    if _POOL_IS_FULL in log:
        cause = f"the runner ran out of a fixed memory pool ({ending})"
        advice = (
            f"enlarge {_full_pool(log)} in ExecuTorch's {_RUNNER_SOURCE} and build the runner "
            "again, or use a device with Python. The limit is this runner's, not the device's"
        )
    elif ending == "SIGABRT" and not _LINE_TAG.search(log):
        advice = (
            "build the runner with -DEXECUTORCH_ENABLE_LOGGING=ON to see why: a Release build "
            f"logs nothing without it. A runner aborts if it lacks any of {needs}, or if the "
            "program needs more than its fixed memory pools hold"
        )
    else:
        advice = f"check that the runner has {needs}, and that the device has free space"
    return EtprofError(f"Running the program on {address}", with_stderr(cause, log), advice)


def _full_pool(log: str) -> str:
    """Name the pool that ran out: one holds kernels' scratch memory, the other the method."""
    if "Failed to allocate temp memory" in log or "Execution of method" in log:
        return "temp_allocator_pool (1 MB)"
    return "method_allocator_pool (4 MB)"
