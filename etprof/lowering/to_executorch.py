"""Runs ExecuTorch's own lowering, and writes the program."""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import Module

from etprof.analysis.recipes import CALIBRATE
from etprof.devices import worker
from etprof.errors import EtprofError, Kind, stage
from etprof.formats import etrecord
from etprof.formats.folder import Folder
from etprof.lowering import recipes
from etprof.lowering.backends.backend import Simulator
from etprof.lowering.recipes import Blueprint
from etprof.model import graph
from etprof.records.graph import Lowering
from etprof.records.program import DEFAULT_METHOD, PORTABLE
from etprof.upstream import hooks, private, shortcuts
from etprof.upstream.patching import wrap

_TRANSFORMED = "edge_after_transform"  # what an ETRecord calls the graph after the passes
_OPERATOR_ADVICE = "rewrite the operator that the error names"
_ADVICE = (
    f"backend='portable' to see whether the backend or the model is at fault, or {_OPERATOR_ADVICE}"
)
_DATA_DEPENDENT_ADVICE = (
    "do not take a size or an index from a tensor's values, as int(), .item() and .tolist() do. "
    "Keep the size fixed, and select with a mask and torch.where"
)
# From the memory planner. The names of the sizes that depend on a tensor's values start with "u".
_UNBOUNDED_SIZE = "finite upper bound for symbolic expression u"
_TORCHAO_ADVICE = (
    "a config that lowers: Int8DynamicActivationIntxWeightConfig(torch.int4) for a Linear, and "
    "IntxWeightOnlyConfig() for an Embedding. Or pass the float model, with recipe="
)

# Both are keyed by the method's name.
Blueprints = Mapping[str, Blueprint]
Programs = Mapping[str, ExportedProgram]


@dataclass(frozen=True)
class Graphs:
    """The graphs and records that a lowering produces besides the program."""

    blueprint: Blueprint
    quantized: ExportedProgram  # the float graph as the recipe changed it
    edge: ExportedProgram  # before partitioning; the probe is made from it
    record: Any  # ExecuTorch's own ETRecord object
    lowering: Lowering
    refusals: dict[str, str]
    simulator: Simulator | None


def lower(blueprint: Blueprint, quantized: ExportedProgram) -> tuple[Any, Graphs]:
    """`lower_methods` for a program with one method."""
    manager, graphs = lower_methods({DEFAULT_METHOD: blueprint}, {DEFAULT_METHOD: quantized})
    return manager, graphs[DEFAULT_METHOD]


def lower_methods(blueprints: Blueprints, programs: Programs) -> tuple[Any, dict[str, Graphs]]:
    """Lower the methods into one program. The first method's backend and passes apply to all.

    The `ExecutorchProgramManager` is returned separately, because it holds copies of the weights.
    """
    blueprint = next(iter(blueprints.values()))
    backend = blueprint.backend
    for program in programs.values():
        _refuse_missing_scales(program)
    with _lowering_stage(blueprint), shortcuts.take("lowering"):
        if any(_is_quantized(node) for each in programs.values() for node in each.graph.nodes):
            import executorch.kernels.quantized  # noqa: F401  (quantize operators' out variants)
        with backend.collect_refusals() as refusals, backend.take_shortcuts():
            manager, simulator = backend.compile(partial(_to_edge, programs, blueprints), _finish)
        if len(programs) > 1:
            refusals = {}  # they are keyed by node name, and the methods' names collide
        record = manager.get_etrecord()
        graphs = {}
        for name, own in blueprints.items():
            edge = _edge_of(record, name)
            maps = manager.debug_handle_map[name], manager.delegate_map[name]
            lowering = etrecord.lowering(own.source.nodes, graph.nodes(edge), *maps)
            # After the user's passes, so that the backend is not blamed for what they changed.
            quantized = edge if blueprint.recipe.passes else programs[name]
            graphs[name] = Graphs(own, quantized, edge, record, lowering, refusals, simulator)
    return manager, graphs


@contextmanager
def _lowering_stage(blueprint: Blueprint) -> Iterator[None]:
    """Turn a failure into an `EtprofError` with advice that fits it."""
    advice = _OPERATOR_ADVICE if blueprint.recipe.backend == PORTABLE else _ADVICE
    if blueprint.subject.has_torchao_weights:
        advice = _TORCHAO_ADVICE
    try:
        with stage("Lowering", advice, Kind.LOWERING):
            yield
    except EtprofError as error:
        # Such a model exports, and fails only when its operators are decomposed.
        if isinstance(error.__cause__, GuardOnDataDependentSymNode):
            error.advice = _DATA_DEPENDENT_ADVICE
        elif _UNBOUNDED_SIZE in error.cause:
            error.cause = f"a tensor's size depends on the data, and has no bound. {error.cause}"
        raise


def _refuse_missing_scales(program: ExportedProgram) -> None:
    """A per-channel observer that has seen no data gives one scale, which no backend can lower."""
    for node in program.graph.nodes:
        if graph.target(node) != "quantized_decomposed.dequantize_per_channel.default":
            continue
        weight, scales, _, axis = node.args[:4]
        if graph.shape_of(scales) == (1,) and weight.meta["val"].shape[axis] > 1:
            cause = "the model was never calibrated, so its weights have no scale for each channel"
            raise EtprofError("Reading the model", cause, f"to get a calibrated model, {CALIBRATE}")


def _is_quantized(node: Any) -> bool:
    return graph.converts(node) or graph.target(node).startswith("quantized_decomposed.")


def lower_probe(edges: Programs, blueprints: Blueprints) -> tuple[Any, Simulator | None]:
    """Lower a graph that is already in the edge dialect."""
    from executorch.exir import EdgeProgramManager

    def partition() -> Any:
        return _partition(
            EdgeProgramManager(edges, compile_config=private.unchecked_edge_config()), blueprints
        )

    backend = next(iter(blueprints.values())).backend
    with shortcuts.take("lowering"), backend.take_shortcuts():
        return backend.compile(partition, _finish, probe=True)


def _to_edge(programs: Programs, blueprints: Blueprints) -> Any:
    from executorch.exir import to_edge, to_edge_transform_and_lower

    blueprint = next(iter(blueprints.values()))
    partitioners = {name: each.partitioners() for name, each in blueprints.items()}
    passes = list(blueprint.recipe.passes) or None
    config = private.unchecked_edge_config(*blueprint.backend.preserved_ops)
    options = {"compile_config": config, "generate_etrecord": True}
    options["constant_methods"] = blueprint.subject.constant_methods or None
    with _keep_layer_ids_in_passes():
        try:
            return to_edge_transform_and_lower(programs, passes, partitioners, **options)
        except RuntimeError:
            # That function does not decompose a Linear, since it expects the delegate to take it.
            # Inside a `cond` no delegate does, so it fails. Lower in two steps instead.
            nodes = [node for program in programs.values() for node in program.graph.nodes]
            if not any(map(graph.branches, nodes)):
                raise
            manager = to_edge(programs, **options)
            if passes:
                manager = manager.transform(passes)
                private.etrecord_or_none(manager).add_extra_export_modules(
                    {_TRANSFORMED: copy.deepcopy(manager)}
                )
            return _partition(manager, blueprints)


def _keep_layer_ids_in_passes() -> AbstractContextManager[Any]:
    """While the user's passes run, a node that replaces a layer's becomes part of that layer."""

    def transform_and_inherit(transform: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            stage("Running the recipe's passes", "fix the pass that the error names"),
            graph.inheriting("from_node", "debug_handle", "nn_module_stack", "stack_trace"),
        ):
            return transform(*args, **kwargs)

    return wrap(hooks.RUN_EDGE_PASSES, transform_and_inherit)


def _edge_of(record: Any, method: str) -> ExportedProgram:
    """The graph that the partitioners were given: the one after the transform passes, if any."""
    edge = record.edge_dialect_program
    if isinstance(edge, dict):
        edge = edge[method]
    return (record.graph_map or {}).get(f"{_TRANSFORMED}/{method}", edge)


def _partition(manager: Any, blueprints: Blueprints) -> Any:
    for partitioners in zip(*(each.partitioners() for each in blueprints.values())):
        manager = manager.to_backend(dict(zip(blueprints, partitioners)))
    return manager


def _finish(manager: Any) -> Any:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    programs = [manager.exported_program(name) for name in manager.methods]
    stored = [name for program in programs for name in buffers_to_store(program)]
    passes = [InitializedMutableBufferPass(stored)] if stored else []
    # The runtime has no kernel for torchao's operators. One that no delegate took must be fused
    # into its layer, which ExecuTorch can do for an embedding.
    nodes = [node for program in programs for node in program.graph.nodes]
    fuses = any(graph.target(node).startswith("torchao.") for node in nodes)
    config = ExecutorchBackendConfig(passes=passes, do_quant_fusion_and_const_prop=fuses)
    if len(programs) > 1:
        config.memory_planning_pass = MemoryPlanningPass(share_mutable_buffers=True)
    with graph.inheriting("debug_handle") if fuses else nullcontext():
        return manager.to_executorch(config)


def buffers_to_store(program: ExportedProgram) -> list[str]:
    """The runtime starts a mutable buffer at zero unless its value is stored.

    Storing a float cache of zeros would only make the file larger. An integer counter is stored
    even if it is zero, so that loading the method resets it.
    """
    held, signature = graph.weights(program), program.graph_signature
    mutated = set(signature.buffers_to_mutate.values())
    stored = []
    for name, buffer in signature.inputs_to_buffers.items():
        if buffer in mutated and (held[buffer].any() or not held[buffer].is_floating_point()):
            stored.append(name)
    return stored


def free_memory() -> None:
    """Free a finished lowering. Two caches keep its delegates, and its graphs have cycles."""
    from executorch.exir.backend.utils import is_same_node

    is_same_node.cache_clear()
    with suppress(EtprofError):  # if torch has moved this cache, only some memory is lost
        for entry in list(private.fake_tensor_cache):
            if any(isinstance(part, Module) for part in entry.key):
                del private.fake_tensor_cache[entry]
    gc.collect()
    worker.trim_heap()


def read_manager(manager: Any, method: str) -> Lowering:
    """Read the graphs of a program that the user lowered. A delegate keeps its source graph."""
    source, edge = None, manager.exported_program(method)
    try:
        record = manager.get_etrecord()
    except RuntimeError:
        pass  # it was lowered without one
    else:
        source = record.exported_program if method == "forward" else None
        edge = _edge_of(record, method)
    maps = manager.debug_handle_map[method], manager.delegate_map[method]
    return etrecord.lowering(graph.nodes(source) if source else (), graph.nodes(edge), *maps)


def write_pte(manager: Any, folder: Folder) -> Path:
    with folder.create(".pte") as path, path.open("wb") as stream:
        manager.write_to_file(stream)
    return folder.file(".pte")


def write_program(blueprint: Blueprint, folder: Folder) -> tuple[Path, Graphs]:
    """`write_methods` for a program with one method."""
    method = blueprint.subject.method
    pte, graphs = write_methods({method: blueprint}, folder)
    return pte, graphs[method]


def write_methods(blueprints: Blueprints, folder: Folder) -> tuple[Path, dict[str, Graphs]]:
    """Apply the recipes, lower, and write the .pte."""
    _refuse_read_only_state(blueprints)
    programs = {name: recipes.apply(each) for name, each in blueprints.items()}
    manager, graphs = lower_methods(blueprints, programs)
    pte = write_pte(manager, folder)
    del manager
    free_memory()
    return pte, graphs


def _refuse_read_only_state(blueprints: Blueprints) -> None:
    """Quantizers and delegates take a buffer that a method never writes for a constant."""
    state = set().union(*(each.subject.state_names for each in blueprints.values()))
    for method, blueprint in blueprints.items():
        program, unwritten = blueprint.subject.program, state - blueprint.subject.state_names
        for node in program.graph.nodes:
            buffer = program.graph_signature.inputs_to_buffers.get(node.name)
            if buffer in unwritten and node.users:
                cause = f"{method} only reads the buffer {buffer}, which another method writes"
                raise EtprofError("Lowering", cause, f"pass its value to {method} as an input")
