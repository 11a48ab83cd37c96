"""Writes a script that shows one layer's fault with torch and executorch alone.

The layer is cut from the ETRecord's edge graph. Some faults appear only with the layers before it.
So each script is run, and more layers are added until it shows the fault.
"""

import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch.export import ExportedProgram

from etprof.analysis.tables import Tables
from etprof.devices.environment import describe_environment
from etprof.devices.process import RUN_TIMEOUT_S, with_stderr
from etprof.errors import EtprofError, stage
from etprof.formats.files import FilePath
from etprof.formats.folder import Folder
from etprof.lowering import backends, recorded_graphs
from etprof.lowering.reproducer import excerpt
from etprof.model import graph
from etprof.records.recipe import DEFAULT_BACKEND, Recipe

STAGE = "Writing the reproducer"
_MOST_CUTS = 5
_SHOWN_DB = 15  # a script shows the fault if its SQNR is at most this far above the profile's


@dataclass(frozen=True)
class _Script:
    layer: str
    excerpt: excerpt.Excerpt
    partitioner: type | None
    context: bool
    outcome: str = ""

    def write(self, folder: Folder) -> Path:
        text = resources.files(__name__).joinpath("script.py.jinja").read_text("utf-8")
        template = jinja2.Template(text, trim_blocks=True, keep_trailing_newline=True)
        quantizes = any("quantized_decomposed" in line for line in self.excerpt.lines)
        source = template.render(vars(self), layer=ascii(self.layer), quantizes=quantizes)
        with folder.create(".pt") as path:
            torch.save({"weights": self.excerpt.weights, "inputs": self.excerpt.inputs}, path)
        with folder.create(".py") as path:
            path.write_text(source, "utf-8")
        return folder.file(".py")

    def run(self) -> float:
        """Run the script, and return the lowest SQNR that it prints."""
        scratch = Folder()
        command = [sys.executable, "-P", str(self.write(scratch))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=RUN_TIMEOUT_S)
        scratch.discard()
        printed = re.findall(r"^SQNR: (\S+) dB", done.stdout, re.MULTILINE)
        if not printed:
            cause = with_stderr("the layer does not run by itself", done.stderr)
            raise EtprofError(STAGE, cause, "a layer next to it")
        return min(map(float, printed))


def write(tables: Tables, layer: str, etrecord: Path, out: FilePath) -> Path:
    partitioner = _partitioner(tables.recipe, tables.layers.set_index("layer")["backend"][layer])
    with stage(STAGE, "profile the model again, with this version of executorch"):
        program, example = _read_edge(etrecord, tables.measurement.method)
        nodes = _nodes_of(program, tables, layer)
        script = _Script(layer, excerpt.cut(program, nodes, example), partitioner, context=False)
        sqnr_db = script.run()
        wanted_db = _fault_threshold_db(tables, layer)
        for _ in range(_MOST_CUTS - 1):
            wider = excerpt.with_producers(nodes)
            if wanted_db is None or not sqnr_db >= wanted_db or wider == nodes:
                break
            nodes = wider
            script = replace(script, excerpt=excerpt.cut(program, nodes, example), context=True)
            sqnr_db = script.run()
    if wanted_db is not None and sqnr_db >= wanted_db:
        cause = f"cut out of the model, {layer} reads {sqnr_db:.0f} dB here, and shows no fault"
        advice = (
            "profile again on this machine, with the input that fails as the example input or as "
            "the first prompt. Or report the whole .pte"
        )
        raise EtprofError(STAGE, cause, advice)

    versions = describe_environment(None)
    outcome = (
        f"It printed an SQNR of {sqnr_db:.1f} dB with executorch {versions['executorch']} and "
        f"torch {versions['torch']}, on {versions['os']}."
    )
    with Folder(out, f"reproduce_{layer}").discarded_on_failure() as folder:
        return replace(script, outcome=outcome).write(folder)


def _partitioner(recipe: Recipe, ran_on: str) -> type | None:
    """A script can only name a partitioner that takes no settings, as the default one does."""
    if ran_on == "portable":
        return None
    is_default_build = recipe.named().backend in (None, DEFAULT_BACKEND)
    if ran_on not in (DEFAULT_BACKEND, "mixed") or not is_default_build:
        cause = f"a script can run a layer on {DEFAULT_BACKEND} or on portable kernels only"
        raise EtprofError(STAGE, cause, "a layer whose `backend` is one of those")
    (default,) = backends.resolve(Recipe(backend=DEFAULT_BACKEND)).partitioners()
    return type(default)


def _fault_threshold_db(tables: Tables, layer: str) -> float | None:
    """The SQNR under which a script shows the layer's fault; None if the profile found none."""
    findings = tables.findings
    if layer not in set(findings.loc[findings["code"] == "backend-mismatch", "layer"]):
        return None
    measured = tables.layers.set_index("layer")["backend_sqnr_db"][layer]
    return max(float(measured), 0) + _SHOWN_DB


def _nodes_of(program: ExportedProgram, tables: Tables, layer: str) -> Collection[Any]:
    members, links = tables.attribution.groups.get(layer, ()), tables.measurement.links
    nodes = {
        node
        for node in program.graph.nodes
        if node.op == "call_function"
        and links.call_of(node.meta.get("debug_handle")) in members
        and not graph.converts(graph.call_of(node))
    }
    if not nodes:
        raise EtprofError(STAGE, f"{layer} is not in the program", "a layer whose kind is 'layer'")
    return nodes


def _read_edge(path: Path, method: Any) -> tuple[ExportedProgram, list[Any]]:
    """The graph that was partitioned, and its flat example input."""
    example = recorded_graphs.read_example(path)
    if example is None:
        cause = "the ETRecord has no example input"
        raise EtprofError(STAGE, cause, "profile the model itself, and not its .pte")
    return recorded_graphs.read_edge(path, method.name if method else "forward"), example
