"""Records each partition's TOSA graph during Arm's lowering, and runs Vela in a subprocess.

By default, the lowering runs Vela in this process, which Vela can exit or crash. It also splits
Vela's paths at spaces, and lets each partition overwrite the previous one's reports. The .pte is
the same either way.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.backends.arm import arm_vela
from torch.fx import Node

from etprof.errors import EtprofError, stage
from etprof.lowering.backends.ethos_u import vela
from etprof.model.graph import inheriting
from etprof.upstream import ethos_u as hooks
from etprof.upstream.patching import wrap

# Where the user's configuration is copied to, since a compile spec splits its flags at spaces.
CONFIG = "./vela.ini"
_LAST_LINES = 6
_STAGE = "Compiling with Vela"
_ADVICE = (
    "check memory_mode, system_config, vela_config and vela_flags; "
    "or keep_float=[...] for what Vela refuses"
)


@dataclass(frozen=True)
class Compiled:
    """One partition."""

    blob: bytes  # matched with its delegate by identity, since two blobs can have equal bytes
    graph: bytes  # in TOSA
    handles: dict[str, int]  # the debug handle behind each tensor of the graph
    report: vela.Report | None


@contextmanager
def watching(run_vela: bool, config: str | None) -> Iterator[list[Compiled]]:
    """Collect the partitions of a lowering.

    Without `run_vela` the delegates are empty, and only their TOSA graphs can be run.
    """
    compiled: list[Compiled] = []
    handles: dict[str, int] = {}

    # Debug locations would say the same, but they swell the TOSA file and go into the .pte.
    def note_handles(
        serialize: Any,
        visitor: Any,
        node: Node,
        tosa_graph: Any,
        tosa_op: Any,
        inputs: Any,
        outputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if (handle := node.meta.get("debug_handle")) is not None:
            handles.update(dict.fromkeys(outputs, handle))
        serialize(visitor, node, tosa_graph, tosa_op, inputs, outputs, *args, **kwargs)

    def compile_partition(_stock: Any, graph: bytes, flags: list[str], **options: Any) -> Any:
        result, report = _run_vela(graph, flags, options, config) if run_vela else (_empty(), None)
        blob = getattr(result, "processed_bytes", result)  # 1.5 returns the bytes themselves
        compiled.append(Compiled(blob, bytes(graph), dict(handles), report))
        handles.clear()
        return result

    def compile_trial(_stock: Any, graph: bytes, flags: list[str], **options: Any) -> Any:
        """The lowering for a U55 asks Vela whether it can do a large transpose."""
        result, _report = _run_vela(graph, flags, options, None)
        return result

    with (
        wrap(hooks.SERIALIZE_OPERATOR, note_handles),
        inheriting("debug_handle"),  # else a sigmoid's lookup table has no handle
        wrap(hooks.COMPILE_PARTITION, compile_partition),
        wrap(hooks.COMPILE_TRIAL, compile_trial),
    ):
        yield compiled


def _empty() -> Any:
    blob = bytes(bytearray(16))  # a new object each time, since blobs are told apart by identity
    return arm_vela.VelaCompileResult(blob) if hasattr(arm_vela, "VelaCompileResult") else blob


def _run_vela(
    graph: bytes, flags: list[str], options: dict[str, Any], config: str | None
) -> tuple[Any, vela.Report]:
    with tempfile.TemporaryDirectory(prefix="etprof-") as folder:
        Path(folder, "out.tosa").write_bytes(graph)
        if config:
            with stage("Reading vela_config", "mend that line, and save the file as UTF-8"):
                vela.copy_config(config, Path(folder, CONFIG))
        command = [sys.executable, "-P", "-m", "ethosu.vela", *flags, *vela.FLAGS]
        done = subprocess.run(
            [*command, "--output-dir=output", "out.tosa"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise EtprofError(_STAGE, _failure(done), _ADVICE)
        # Arm's own function packs what it finds in the folder.
        with stage(_STAGE, _ADVICE), wrap(hooks.RUN_VELA, lambda *_: None):
            options = options | {"intermediate_path": folder}
            packed = arm_vela.vela_compile(graph, list(flags), **options)
            return packed, vela.read(Path(folder, "output"))


def _failure(done: "subprocess.CompletedProcess[str]") -> str:
    """Vela's error message, without its usage text or its traceback, whose frames are indented."""
    lines = [*done.stdout.splitlines()[-_LAST_LINES:], *done.stderr.splitlines()]
    words = [
        line[:300]
        for line in lines
        if line.strip() and not line.startswith((" ", "Traceback", "usage:"))
    ]
    ending = f"Vela exited with code {done.returncode}."
    if done.returncode < 0:
        ending = f"Vela was killed by signal {-done.returncode}."
    return "\n".join([ending, *words[-_LAST_LINES:]])
