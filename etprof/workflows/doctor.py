"""`etprof.doctor`: tries each part of the install for real."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from etprof.capture import toolchain
from etprof.capture.devices.runtime import Worker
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
    """The checks in order. The others all need the first two, so they are skipped if one of those fails."""
    steps: dict[str, Callable[[], str]] = {
        "versions": lambda: f"{toolchain.check_pair()}, Python {platform.python_version()}",
        "runtime": _runtime,
        "portable": partial(_traced, "portable"),
        "xnnpack": partial(_traced, "xnnpack"),
    }
    checks = []
    for name, step in steps.items():
        try:
            checks.append(Check(name, "ok", step()))
        except EtprofError as error:
            checks.append(Check(name, "FAILED", error.cause, error.advice))
            if len(checks) <= 2:
                return checks
    if vela := toolchain.version("ethos-u-vela"):
        return [*checks, Check("ethos-u", "ok", f"Vela {vela} is installed, for estimates")]
    return [
        *checks,
        Check("ethos-u", "absent", "Vela is not installed", 'pip install "executorch[ethos-u]"'),
    ]


def _runtime() -> str:
    with Worker(threads=1) as worker:
        return f"starts, with {len(worker.operators)} operators and the backends {', '.join(sorted(worker.backends))}"


def _traced(backend: str) -> str:
    with toolchain.session(1):
        import torch

        model, example = torch.nn.Linear(8, 8), torch.ones(1, 8)
    artifacts = generate_etrecord(model, example, backend=backend)
    dump = generate_etdump(artifacts, example, runs=1)
    if (
        not inspect(dump, artifacts.etrecord, artifacts.pte)
        .kernels["name"]
        .str.contains("Connected|addmm")
        .any()
    ):
        raise EtprofError(
            "Tracing",
            "the trace names none of its kernels",
            f"use a Linux wheel: {toolchain.INSTALL}",
        )
    return "lowers and runs, and the tracer records its kernels"
