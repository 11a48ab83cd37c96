"""The installed torch and executorch: whether they fit, what they are, and how to use them without side effects.

Neither is imported until `session` has checked that importing them will work.
"""

import gc
import io
import logging
import os
import platform
import random
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import TextIO

import numpy as np
from tqdm.auto import tqdm

from etprof import __version__
from etprof.errors import EtprofError, stage
from etprof.records.measurement import Fact

TORCH_FOR = {
    "1.5": "2.14",
    "1.6": "2.15",
}  # executorch 1.5 declares no torch, so a wrong pair installs in silence
INSTALL = 'pip install "executorch==1.6.*" "torch==2.15.*"'

Progress = Callable[[str], None]


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_pair() -> str:
    """The installed pair, in words. Raises, with the command that mends it, if they do not fit."""
    executorch, torch = version("executorch"), version("torch")
    if not executorch or not torch:
        raise EtprofError(
            "Checking the install",
            f"{'torch' if executorch else 'executorch'} is not installed",
            INSTALL,
        )
    series, torch_series = (".".join(each.split(".")[:2]) for each in (executorch, torch))
    if series not in TORCH_FOR:
        cause = (
            f"executorch {executorch} is installed, and etprof works with {' and '.join(TORCH_FOR)}"
        )
        raise EtprofError("Checking the install", cause, INSTALL)
    if TORCH_FOR[series] != torch_series:
        cause = f"executorch {executorch} needs torch {TORCH_FOR[series]}, and torch {torch} is installed"
        raise EtprofError(
            "Checking the install", cause, f'pip install "torch=={TORCH_FOR[series]}.*"'
        )
    return f"executorch {executorch} with torch {torch}"


def cpu() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor()


def environment(threads: int | None) -> dict[str, Fact]:
    return {
        "etprof": __version__,
        **{package: version(package) for package in ("executorch", "torch", "torchao")},
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.machine()}",
        "cpu": cpu(),
        "cores": os.cpu_count(),
        "threads": threads,
        "date": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "commit": _commit(),
    }


def _commit() -> str | None:
    """The tag or commit of the working directory. `git describe --dirty` would lock and rewrite the index."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=5
        ).stdout.strip()

    try:
        return git("describe", "--tags", "--always") + "-dirty" * bool(
            git("status", "--porcelain", "-uno")
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@contextmanager
def session(steps: int, threads: int | None = None) -> Iterator[Progress]:
    """A progress bar in place of the toolchain's noise. Global state is put back afterwards, whatever happens."""
    check_pair()
    layout = "{desc} {bar} {n}/{total} [{elapsed}]"
    with ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(desc="Starting", total=steps, leave=False, bar_format=layout, file=sys.stderr)
        )
        _silence(stack)
        # Lowering allocates millions of objects that all stay alive, so frequent collections only cost time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000, 20, 20)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with stage("Importing torch", f"run `etprof doctor`, or reinstall: {INSTALL}"):
            import torch
        # What is alive by now is mostly modules, which a collection during the session need not visit.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())  # with gradients on, a KV cache fails to lower
        torch.set_num_threads(threads or torch.get_num_threads())

        def progress(text: str) -> None:
            bar.n = min(bar.n + 1, steps)
            bar.set_description_str(text)

        yield progress


def _silence(stack: ExitStack) -> None:
    root = logging.getLogger()
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.callback(logging.disable, root.manager.disable)
    logging.disable()
    # Importing executorch configures the root logger.
    stack.callback(root.setLevel, root.level)
    stack.callback(setattr, root, "handlers", root.handlers[:])
    stack.enter_context(redirect_stdout(_Muted(sys.stdout)))
    stack.enter_context(redirect_stderr(_Muted(sys.stderr)))
    stack.callback(_Muted.open.clear)


class _Muted(io.TextIOBase):
    """Drops text during a session. Afterwards it passes text on, for log handlers that kept it."""

    open: set["_Muted"] = set()

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.open.add(self)

    def write(self, text: str) -> int:
        return len(text) if self in self.open else self._stream.write(text)
