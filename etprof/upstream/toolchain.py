"""The installed torch and executorch: whether they fit, and how to use them without side effects.

Neither is imported until `isolate` has checked that importing them will work.
"""

import ctypes
import gc
import os
import platform
import random
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata, util

import numpy as np

from etprof import __version__, interrupts
from etprof.devices import hardware
from etprof.errors import EtprofError, stage
from etprof.records.measurement import Fact
from etprof.upstream import quiet
from etprof.workflows.setup import progress

# executorch 1.5 declares no torch, so a wrong pair installs in silence.
TORCH_FOR = {"1.5": "2.14", "1.6": "2.15"}
INSTALL = 'pip install "executorch==1.6.*" "torch==2.15.*"'
_RUNTIME_LIBRARY = "executorch.extension.pybindings._C"

# The toolchain patches the whole process while it works, and so does `isolate`.
_turn = threading.RLock()


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_need(packages: str) -> str:
    """For Arm's and Apple's tools, which have no wheels for the newest Python."""
    if sys.version_info >= (3, 14):
        return f"needs {packages}, on Python 3.13 or older"
    return f"needs {packages}"


def check_system() -> None:
    if platform.system() == "Windows":
        raise EtprofError(
            "Checking the system",
            "etprof cannot build or run a program on Windows, where executorch has no event tracer",
            "WSL, Linux or macOS. On Windows, load, inspect, check and every report work",
        )


def check_pair() -> str:
    """The installed pair, in words. Raises, with the command that mends it, if they do not fit."""
    check_system()
    checking, executorch, torch = "Checking the install", version("executorch"), version("torch")
    if not executorch or not torch:
        missing = "torch" if executorch else "executorch"
        raise EtprofError(checking, f"{missing} is not installed", INSTALL)
    needed = TORCH_FOR.get(_series(executorch))
    if needed is None:
        known = " and ".join(TORCH_FOR)
        cause = f"executorch {executorch} is installed, and etprof works with {known}"
        raise EtprofError(checking, cause, INSTALL)
    if needed != _series(torch):
        cause = f"executorch {executorch} needs torch {needed}, and torch {torch} is installed"
        raise EtprofError(checking, cause, f'pip install "torch=={needed}.*"')
    return f"executorch {executorch} with torch {torch}"


def _series(release: str) -> str:
    return ".".join(release.split(".")[:2])


def environment(threads: int | None) -> dict[str, Fact]:
    return {
        "etprof": __version__,
        **{package: version(package) for package in ("executorch", "torch", "torchao")},
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.machine()}",
        "cpu": hardware.this_machine().processor,
        "cores": os.cpu_count(),
        "threads": threads,
        "date": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "commit": _commit(),
    }


def _commit() -> str | None:
    """Of the working directory. `git describe --dirty` would lock and rewrite the index."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=5)

    try:
        name = git("describe", "--tags", "--always").strip()
        return f"{name}-dirty" if git("status", "--porcelain", "-uno") else name
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _load_runtime_library() -> None:
    """Load the runtime's shared library before anything can import the quantized kernels.

    If `executorch.kernels.quantized` comes first, XNNPACK picks slower kernels for the rest of the
    process. etprof's workers are not affected, but the user's own runs of a .pte would be. Lowering
    imports those kernels, and so does Arm's quantizer. The library is only loaded and not imported,
    because importing it reads settings that the user may still want to change.
    """
    with suppress(ImportError, OSError):  # a program can be lowered where none can run
        spec = util.find_spec(_RUNTIME_LIBRARY)
        if spec and spec.origin:
            ctypes.CDLL(spec.origin)


@contextmanager
def isolate(steps: int, threads: int | None = None) -> Iterator[progress.Progress]:
    """Show a progress bar in place of the toolchain's noise, and put global state back after.

    Calls from several threads take turns.
    """
    check_pair()
    with _turn, interrupts.deferred(), ExitStack() as stack:
        start_step = stack.enter_context(progress.show(steps))
        stack.enter_context(quiet.this_thread())
        # Lowering makes millions of objects that stay alive, so they are seldom visited again.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(20_000, 10, 50)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with stage("Importing torch", f"run `etprof doctor`, or reinstall: {INSTALL}"):
            import torch

            from etprof.upstream import inductor

            inductor.postpone_import()
        _load_runtime_library()
        # What is alive by now is mostly modules, which a collection need not visit.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())  # with gradients on, a KV cache fails to lower
        torch.set_num_threads(threads or torch.get_num_threads())
        yield start_step
