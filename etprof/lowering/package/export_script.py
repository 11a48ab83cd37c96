"""Writes export.py, which builds the program again with torch and executorch alone.

The script lowers the graph that the partitioners were given, saved as a .pt2. The whole recipe has
been applied to that graph, so the script is the same for every recipe.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from torch.export import ExportedProgram

from etprof.analysis.package import contract
from etprof.delegates import programs, readers_of
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, stage
from etprof.formats.package import SCRIPT, sha256
from etprof.lowering import backends, recorded_graphs, to_executorch
from etprof.lowering.backends.backend import ScriptLines
from etprof.lowering.package import cases as test_cases
from etprof.lowering.package.cases import Cases
from etprof.model import graph
from etprof.records.measurement import Measurement
from etprof.records.program import PORTABLE, Program
from etprof.records.recipe import CUSTOM, THEN, covers
from etprof.upstream import toolchain

_STAGE = "Building the program with export.py"


def write(
    measurement: Measurement, runnable: Runnable, etrecord: Path | None, cases: Cases | None
) -> dict[str, Any]:
    """Write the script and its graphs beside the .pte. Return their entry in contract.json."""
    if etrecord is None:
        raise EtprofError(_STAGE, "there is no ETRecord, which holds the graph to build from")
    folder, graphs = runnable.pte.parent, contract.graph_files(runnable.program)
    with stage(_STAGE, ""):
        from executorch import exir

        lines = _lines_of_backend(measurement)
        edges = {name: recorded_graphs.read_edge(etrecord, name) for name in graphs}
        for name, edge in edges.items():
            exir.save(edge, folder / graphs[name])
        (folder / SCRIPT).write_text(_render(measurement, edges, lines), "utf-8")
        del edges, edge  # free the weights before the script loads them again
        checked = _check(folder / SCRIPT, runnable, cases)
    versions = {name: toolchain.version(name) for name in ("executorch", "torch")}
    return {"file": SCRIPT, "graphs": list(graphs.values()), "checked": checked, "with": versions}


def _lines_of_backend(measurement: Measurement) -> ScriptLines:
    """If the partitioners are unknown, try the delegates' default ones."""
    recipe, method = measurement.recipe, measurement.method
    assert method
    if recipe.backend in (None, CUSTOM):
        names = [reader.backend for reader in readers_of(method)]
        recipe = replace(recipe, backend=THEN.join(names) or PORTABLE)
    lines = backends.resolve(recipe).script_lines()
    if lines is None:
        raise EtprofError(_STAGE, f"etprof has no script for these settings of {recipe.backend}")
    return lines


def _render(measurement: Measurement, edges: dict[str, ExportedProgram], lines: ScriptLines) -> str:
    program = measurement.program
    assert program
    targets = {graph.target(node) for edge in edges.values() for node in _all_nodes(edge)}
    kept = {name: _kept_portable(measurement, name, edge, lines) for name, edge in edges.items()}
    text = resources.files(__package__).joinpath("export.py.jinja").read_text("utf-8")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["literal"] = ascii  # so that the user's names cannot become code
    return environment.from_string(text).render(
        backend=lines,
        operator_modules=recorded_graphs.operator_modules(" ".join(targets)),
        graphs=contract.graph_files(program),
        constants=contract.constants(program),
        kept=kept if any(kept.values()) and lines.keep_portable else None,
        stored=[name for edge in edges.values() for name in to_executorch.buffers_to_store(edge)],
        is_dynamic=any(edge.range_constraints for edge in edges.values()),
        has_torchao=any(target.startswith("torchao.") for target in targets),
    )


def _all_nodes(edge: ExportedProgram) -> list[Any]:
    """Includes the nodes in the branches of a `cond`."""
    modules = [each for each in edge.graph_module.modules() if hasattr(each, "graph")]
    return [node for module in modules for node in module.graph.nodes if node.op == "call_function"]


def _kept_portable(
    measurement: Measurement, method: str, edge: ExportedProgram, lines: ScriptLines
) -> list[str]:
    """The names of the nodes that etprof kept out of the delegates."""
    places = measurement.recipe.keep_portable
    calls = measurement.calls_by_id()
    is_profiled = bool(measurement.method and measurement.method.name == method)
    kept = []
    for node in _all_nodes(edge):
        module, layer = graph.module_of(node), ""
        call = calls.get(measurement.links.call_of(node.meta.get("debug_handle")))
        if call and is_profiled:
            module, layer = call.module, call.id
        is_named = covers(places, module, layer) and not graph.converts(node)
        if is_named or lines.refuses(node, edge):
            kept.append(node.name)
    return kept


def _check(script: Path, runnable: Runnable, cases: Cases | None) -> str:
    """Run the script in a new process, and say how closely it rebuilt the program."""
    with tempfile.TemporaryDirectory(prefix="etprof-") as scratch:
        pte = Path(scratch, "rebuilt.pte")
        command = [sys.executable, "-P", "-B", "-W", "ignore", os.fspath(script), os.fspath(pte)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", cwd=scratch
        )
        if done.returncode:
            errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", done.stderr, re.MULTILINE)
            reason = errors[-1] if errors else f"exit code {done.returncode}"
            raise EtprofError(_STAGE, f"the script failed with {reason}")
        if sha256(pte) == sha256(runnable.pte):
            return "identical file"
        rebuilt = Runnable(pte, programs.read(pte, runnable.program.methods[0].name))
        if _outline(rebuilt.program) != _outline(runnable.program):
            raise EtprofError(_STAGE, "the script built a program with other instructions")
        if cases is None or cases.outputs is None:
            return "same instructions; the outputs were not compared"
        outputs = test_cases.run_program(rebuilt, cases.inputs)
    for case in zip(outputs, cases.outputs):
        if not all(map(_is_same_output, *case)):
            raise EtprofError(_STAGE, "the script built a program with other outputs")
    return "same instructions and outputs"


def _outline(program: Program) -> dict[str, Any]:
    """What each method takes, gives, keeps and runs, including inside its delegates."""
    outline = {}
    for method in program.methods:
        steps = [(each.name, [node.kind for node in each.nodes]) for each in method.instructions]
        state = [each for each in method.tensors if each.role == "state"]
        kept = Counter((each.value, each.memory, each.has_initial_value) for each in state)
        outline[method.name] = method.inputs, method.outputs, kept, steps
    return outline


def _is_same_output(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours, theirs, equal_nan=True)
    return bool(ours == theirs)
