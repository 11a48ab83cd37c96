"""From the float model to a .pte and its ETRecord."""

import ctypes
import gc
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.nn import Module

from etprof.capture import graph, recipes, shortcuts
from etprof.capture.backends.backend import Backend
from etprof.capture.recipes import Blueprint
from etprof.errors import EtprofError, stage
from etprof.formats import etrecord
from etprof.formats.folder import Folder
from etprof.records.graph import Lowering

_ADVICE = "backend='portable' to tell the backend's faults from the model's, or rewrite the operator that the error names"


@dataclass
class Build:
    blueprint: Blueprint
    built: ExportedProgram  # as quantized
    edge: ExportedProgram  # before partitioning; the probe is made from it
    manager: Any
    record: Any  # the stock ETRecord
    lowering: Lowering
    refusals: dict[str, str]

    def release(self) -> None:
        """Once the .pte is written, let go of the copies of the weights that lowering made."""
        self.manager = None if self.blueprint.backend.runs_here else self.manager
        free_memory()


def free_memory() -> None:
    """Two caches of the toolchain hold every delegate for good, graphs are cycles, and glibc keeps what is freed."""
    from executorch.exir.backend.utils import is_same_node

    is_same_node.cache_clear()
    for key in [
        key for key in FakeTensorMode.cache if any(isinstance(part, Module) for part in key.key)
    ]:
        del FakeTensorMode.cache[key]
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def build(blueprint: Blueprint, built: ExportedProgram | None = None) -> Build:
    source = blueprint.subject.nodes
    built = built or recipes.apply(blueprint)
    with stage("Lowering", _ADVICE):
        from executorch.exir import to_edge, to_edge_transform_and_lower

        if any(map(graph.converts, built.graph.nodes)):
            import executorch.kernels.quantized  # noqa: F401  (the out variants of quantize operators)

        def partition() -> Any:
            options = {"compile_config": _unchecked(), "generate_etrecord": True}
            try:
                return to_edge_transform_and_lower(
                    built, partitioner=blueprint.backend.partitioners(), **options
                )
            except RuntimeError:
                # It keeps a Linear whole for the delegate, even inside a `cond`, where no delegate takes it.
                if not any(map(graph.branches, built.graph.nodes)):
                    raise
                return _partitioned(to_edge(built, **options), blueprint.backend)

        with (
            blueprint.backend.refusals() as refusals,
            blueprint.backend.shortcuts(),
            shortcuts.lean_lowering(),
        ):
            manager = blueprint.backend.compile(partition, _finish)
        record = manager.get_etrecord()
        edge = record.edge_dialect_program
        maps = manager.debug_handle_map["forward"], manager.delegate_map["forward"]
        return Build(
            blueprint,
            built,
            edge,
            manager,
            record,
            etrecord.lowering(source, graph.nodes(edge), *maps),
            refusals,
        )


def relower(edge: ExportedProgram, backend: Backend) -> Any:
    """An `ExecutorchProgramManager` from a graph that is already in the edge dialect."""
    from executorch.exir import EdgeProgramManager

    def partition() -> Any:
        return _partitioned(EdgeProgramManager(edge, compile_config=_unchecked()), backend)

    with backend.shortcuts(), shortcuts.lean_lowering():
        return backend.compile(partition, _finish, probe=True)


def _partitioned(lowered: Any, backend: Backend) -> Any:
    for partitioner in backend.partitioners():
        lowered = lowered.to_backend(partitioner)
    return lowered


def _unchecked() -> Any:
    """The verifier refuses quantized and half-precision operators that backends take."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)


def _finish(lowered: Any) -> Any:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    # The runtime starts a mutable buffer at zero unless its value is stored.
    program = lowered.exported_program()
    held, signature = program.constants | program.state_dict, program.graph_signature
    mutated = set(signature.buffers_to_mutate.values())
    stored = [
        name
        for name, buffer in signature.inputs_to_buffers.items()
        if buffer in mutated and _stored(held[buffer])
    ]
    return lowered.to_executorch(
        ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(stored)] if stored else [])
    )


def _stored(buffer: Any) -> bool:
    """A cache of zeros would only make the file larger. A counter is stored, so that loading the method resets it."""
    return bool(buffer.any()) or not buffer.is_floating_point()


def lowering_of(manager: Any, method: str) -> Lowering:
    """For a program that the user lowered. Each delegate keeps the graph that it was made from."""
    try:
        record = manager.get_etrecord()
    except RuntimeError:
        source, edge = None, manager.exported_program(method)
    else:
        source, edge = (
            record.exported_program if method == "forward" else None,
            record.edge_dialect_program,
        )
        edge = edge[method] if isinstance(edge, dict) else edge
    maps = manager.debug_handle_map[method], manager.delegate_map[method]
    return etrecord.lowering(graph.nodes(source) if source else (), graph.nodes(edge), *maps)


def write_pte(manager: Any, folder: Folder, suffix: str = ".pte") -> Path:
    with folder.create(suffix) as path, path.open("wb") as stream:
        manager.write_to_file(stream)
    return folder.file(suffix)


def write_etrecord(made: Build, folder: Folder) -> Path:
    """The record's first graph is the float model's, so that it names the layers that quantization folds away."""
    record, subject = made.record, made.blueprint.subject
    record.exported_program, record.export_graph_id = subject.program, id(subject.program.graph)
    record.update_representative_inputs(subject.tracing_example.flat())
    try:
        with folder.create(".etrecord") as path:
            record.save(path)
            with zipfile.ZipFile(path, "a") as archive:
                comment = etrecord.COMMENT_PREFIX + made.blueprint.recipe.to_json().encode()
                archive.comment = comment if len(comment) <= zipfile.ZIP_MAX_COMMENT else b""
    except EtprofError as error:
        advice = (
            "etprof.profile, which does not need the file; ExecuTorch cannot serialize every graph"
        )
        raise EtprofError(error.stage, error.cause, advice) from error.__cause__
    return folder.file(".etrecord")
