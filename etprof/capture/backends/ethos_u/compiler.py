"""Watches Arm's lowering: keeps each partition's TOSA graph and its layers, and runs Vela in a process of its own.

Left alone, the lowering runs Vela in this process, where it can exit or crash; splits Vela's paths at spaces; and
lets each partition overwrite the last one's reports. The .pte that comes out is the same either way.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from executorch.backends.arm import arm_vela
from executorch.backends.arm._passes import decompose_permute_for_u55_pass
from executorch.backends.arm.ethosu import backend
from executorch.backends.arm.operators.node_visitor import NodeVisitor
from torch.fx import Node

from etprof.capture.backends.ethos_u import vela
from etprof.errors import EtprofError, stage

CONFIG = "./vela.ini"  # where the user's configuration is copied to, since a compile spec splits its flags at spaces
_LAST_WORDS = 6
_STAGE = "Compiling with Vela"
_ADVICE = "check memory_mode, system_config, vela_config and vela_flags; or keep_float=[...] for what Vela refuses"


@dataclass(frozen=True)
class Compiled:
    blob: (
        bytes  # the very object that its delegate holds: two partitions can compile to equal bytes
    )
    graph: bytes
    handles: dict[str, int]
    report: vela.Report | None


@contextmanager
def watching(run_vela: bool, config: str | None) -> Iterator[list[Compiled]]:
    """Around a lowering. Without `run_vela` the delegates are empty, and only their TOSA graphs can be run."""
    compiled: list[Compiled] = []
    handles: dict[str, int] = {}
    serialize = NodeVisitor._serialize_operator

    # Debug locations would say the same, but they swell the TOSA file and go into the .pte's compile specs.
    def serialized(
        visitor: Any,
        node: Node,
        tosa_graph: Any,
        tosa_op: Any,
        inputs: Any,
        outputs: Any,
        *a: Any,
        **k: Any,
    ) -> None:
        if (handle := node.meta.get("debug_handle")) is not None:
            handles.update(dict.fromkeys(outputs, handle))
        serialize(visitor, node, tosa_graph, tosa_op, inputs, outputs, *a, **k)

    def partition(graph: bytes, flags: list[str], **options: Any) -> Any:
        result, report = _vela(graph, flags, options, config) if run_vela else (_empty(), None)
        compiled.append(
            Compiled(
                getattr(result, "processed_bytes", result), bytes(graph), dict(handles), report
            )
        )
        handles.clear()
        return result

    def trial(graph: bytes, flags: list[str], **options: Any) -> Any:
        """The lowering for a U55 asks Vela whether it can do a large transpose."""
        return _vela(graph, flags, options, None)[0]

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(NodeVisitor, "_serialize_operator", serialized))
        stack.enter_context(
            mock.patch.object(
                Node, "replace_all_uses_with", _inheriting(Node.replace_all_uses_with)
            )
        )
        stack.enter_context(mock.patch.object(backend, "vela_compile", partition))
        stack.enter_context(
            mock.patch.object(decompose_permute_for_u55_pass, "vela_compile", trial)
        )
        yield compiled


def _empty() -> Any:
    blob = bytes(bytearray(16))
    return arm_vela.VelaCompileResult(blob) if hasattr(arm_vela, "VelaCompileResult") else blob


def _inheriting(replace: Callable[..., Any]) -> Callable[..., Any]:
    """Some passes make nodes with no history, such as the table for a sigmoid. They stand for what they replace."""

    def replaced(old: Node, replace_with: Node, *args: Any, **kwargs: Any) -> Any:
        result = replace(old, replace_with, *args, **kwargs)
        pending = [replace_with] if old.meta.get("debug_handle") is not None else []
        while pending:
            new = pending.pop()
            if getattr(new, "op", "") == "call_function" and not new.meta.keys() & {
                "from_node",
                "debug_handle",
            }:
                new.meta["debug_handle"] = old.meta["debug_handle"]
                pending += new.all_input_nodes
        return result

    return replaced


def _vela(
    graph: bytes, flags: list[str], options: dict[str, Any], config: str | None
) -> tuple[Any, vela.Report]:
    with tempfile.TemporaryDirectory(prefix="etprof-") as folder:
        Path(folder, "out.tosa").write_bytes(graph)
        if config:
            with stage("Reading vela_config", "mend that line, and save the file as UTF-8"):
                vela.copy_config(config, Path(folder, CONFIG))
        command = [
            sys.executable,
            "-P",
            "-m",
            "ethosu.vela",
            *flags,
            *vela.FLAGS,
            "--output-dir=output",
            "out.tosa",
        ]
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise EtprofError(_STAGE, _failure(done), _ADVICE)
        # Arm's own function packs what it finds in the folder.
        with stage(_STAGE, _ADVICE), mock.patch.object(arm_vela.vela, "main"):
            packed = arm_vela.vela_compile(
                graph, list(flags), **options | {"intermediate_path": folder}
            )
            return packed, vela.read(Path(folder, "output"))


def _failure(done: "subprocess.CompletedProcess[str]") -> str:
    """Vela's words, without its usage text and the frames of its traceback, which are indented."""
    lines = [*done.stdout.splitlines()[-_LAST_WORDS:], *done.stderr.splitlines()]
    words = [
        line[:300]
        for line in lines
        if line.strip() and not line.startswith((" ", "Traceback", "usage:"))
    ]
    how = (
        f"was killed by signal {-done.returncode}"
        if done.returncode < 0
        else f"exited with code {done.returncode}"
    )
    return "\n".join([f"Vela {how}.", *words[-_LAST_WORDS:]])
