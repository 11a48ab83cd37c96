"""`etprof.doctor`: tries each part of the install for real."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from etprof.capture import toolchain
from etprof.capture.backends import ethos_u
from etprof.capture.devices import local
from etprof.errors import EtprofError
from etprof.workflows.inspect import inspect
from etprof.workflows.steps import generate_etdump, generate_etrecord


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok", "FAILED", or "absent" for an optional part
    detail: str
    fix: str = ""


def doctor() -> list[Check]:
    """Check the install. Each check has a `name`, a `status`, a `detail` and perhaps a `fix`.

    The others all need the first two, so they are skipped if one of those fails.

    Example:
        >>> [check.fix for check in etprof.doctor() if check.status == "FAILED"]
    """
    checks = []
    for name, attempt in {"versions": _try_versions, "runtime": _try_runtime}.items():
        checks.append(_run(name, attempt))
        if checks[-1].status != "ok":
            return checks
    checks += [_run(name, partial(_try_tracing, name)) for name in ("portable", "xnnpack")]
    return [*checks, _run("ethos-u", ethos_u.check_install, failure="absent")]


def _run(name: str, attempt: Callable[[], str], failure: str = "FAILED") -> Check:
    try:
        return Check(name, "ok", attempt())
    except EtprofError as error:
        return Check(name, failure, error.cause, error.advice)


def _try_versions() -> str:
    return f"{toolchain.check_pair()}, Python {platform.python_version()}"


def _try_runtime() -> str:
    with local.start_runtime(threads=1) as runtime:
        backends = ", ".join(sorted(runtime.backends))
        return f"starts, with {len(runtime.operators)} operators and the backends {backends}"


def _try_tracing(backend: str) -> str:
    with toolchain.isolate(steps=1):
        import torch

        model, example = torch.nn.Linear(8, 8), torch.ones(1, 8)
    artifacts = generate_etrecord(model, example, backend=backend)
    dump = generate_etdump(artifacts, example, runs=1)
    kernels = inspect(dump, artifacts.etrecord, artifacts.pte).kernels
    if not kernels["name"].str.contains("Connected|addmm").any():
        advice = f"use a Linux wheel: {toolchain.INSTALL}"
        raise EtprofError("Tracing", "the trace names none of its kernels", advice)
    return "lowers and runs, and the tracer records its kernels"
