"""The versions, machine and commit that a result is recorded with."""

import os
import platform
import subprocess
from datetime import UTC, datetime

from etprof import __version__
from etprof.devices import hardware
from etprof.records.measurement import Fact
from etprof.upstream.toolchain import version


def describe_environment(threads: int | None) -> dict[str, Fact]:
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
    """The working directory's commit. `git describe --dirty` would lock and rewrite the index."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=5)

    try:
        name = git("describe", "--tags", "--always").strip()
        return f"{name}-dirty" if git("status", "--porcelain", "-uno") else name
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
