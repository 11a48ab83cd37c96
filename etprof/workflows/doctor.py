"""`etprof.doctor`: checks each part of the installation by running it."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

from etprof import devices
from etprof.devices import local
from etprof.errors import EtprofError
from etprof.lowering.backends import ethos_u
from etprof.records.device import Device, as_device
from etprof.upstream import patching, private, toolchain
from etprof.workflows.inspect import inspect
from etprof.workflows.setup.isolation import isolate
from etprof.workflows.steps import generate_etdump, generate_etrecord


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok", "FAILED", or "absent" for an optional part or a shortcut
    detail: str
    fix: str = ""


def doctor(device: Device | str | None = None) -> list[Check]:
    """Check the install. Each check has a `name`, a `status`, a `detail` and perhaps a `fix`.

    If a check fails, the checks that depend on it are skipped.

    Args:
        device: A device to check in place of this machine: its connection, its runtime, that
            runtime's version and its tracer. It is an address, or an `etprof.Device`.

    Example:
        >>> [check.fix for check in etprof.doctor() if check.status == "FAILED"]
        >>> etprof.doctor(device="ssh://pi@board")
    """
    if as_device(device).address:
        return _check_device(device)
    checks = []
    for name, attempt in {"versions": _try_versions, "runtime": _try_runtime}.items():
        checks.append(_run(name, attempt))
        if checks[-1].status != "ok":
            return checks
    checks += [
        _run("private names", _try_private_names),
        _run("shortcuts", _try_shortcuts, "absent"),
    ]
    checks += [_run(name, partial(_try_tracing, name)) for name in ("portable", "xnnpack")]
    return [*checks, _run("ethos-u", ethos_u.check_install, failure="absent")]


def _check_device(device: Device | str | None) -> list[Check]:
    try:
        toolchain.check_system()
        with devices.connect(device) as connection:
            machine = connection.machine
            reached = Check("connection", "ok", f"{machine.processor}, {machine.system}")
            runtime = _run("runtime", connection.find_runtime)
            if runtime.status != "ok":
                return [reached, runtime]
            version = _run("version", partial(connection.check_version, runtime.detail))
    except EtprofError as error:
        return [Check("connection", "FAILED", error.cause, error.advice)]
    return [reached, runtime, version, _run("tracer", partial(_try_tracing, "xnnpack", device))]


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


def _try_private_names() -> str:
    with isolate(steps=1):
        for path in private.PATHS.values():
            patching.find(path)
    return "torch and executorch have the private names that etprof needs"


def _try_shortcuts() -> str:
    with isolate(steps=1):
        from etprof.upstream import shortcuts

        if not shortcuts.are_on():
            return "turned off by ETPROF_SHORTCUTS=0"
        with shortcuts.take(*get_args(shortcuts.Scope)) as skipped:
            reasons = "; ".join(f"{name} ({why})" for name, why in skipped.items())
    if skipped:
        cause = f"profiles still work, but use more time or memory without {reasons}"
        raise EtprofError("Checking the shortcuts", cause, toolchain.INSTALL)
    return f"all {len(shortcuts.SHORTCUTS)} apply"


def _try_tracing(backend: str, device: Device | str | None = None) -> str:
    with isolate(steps=1):
        import torch

        model, example = torch.nn.Linear(8, 8), torch.ones(1, 8)
    artifacts = generate_etrecord(model, example, backend=backend)
    dump = generate_etdump(artifacts, example, runs=1, device=device)
    kernels = inspect(dump, artifacts.etrecord, artifacts.pte).kernels
    if not kernels["name"].str.contains("Connected|addmm").any():
        advice = f"use a Linux wheel: {toolchain.INSTALL}"
        if device:
            advice = "a runtime that was built with -DEXECUTORCH_ENABLE_EVENT_TRACER=ON"
        raise EtprofError("Tracing", "the trace names none of its kernels", advice)
    return "lowers and runs, and the tracer records its kernels"
