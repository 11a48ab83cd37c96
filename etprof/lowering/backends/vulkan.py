"""Vulkan, for the GPUs of Android phones. Lowering works on any machine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from executorch.backends.vulkan.partitioner import vulkan_partitioner
from torch.fx import Graph, Node

from etprof.analysis import operators
from etprof.delegates.vulkan.blob import overhead_of
from etprof.delegates.vulkan.owners import key
from etprof.lowering.backends import options
from etprof.lowering.backends.backend import Backend, ScriptLines, Simulator
from etprof.lowering.backends.partitioner_filter import computes, logged_refusals, refusing
from etprof.lowering.backends.xnnpack import Portable
from etprof.model import graph
from etprof.records.number_format import Format
from etprof.records.recipe import Recipe
from etprof.upstream import shortcuts
from etprof.upstream import vulkan as hooks
from etprof.upstream.patching import wrap

# Those of VulkanPartitioner's `compile_options` that a recipe can set.
OPTIONS = dict.fromkeys(["small_texture_limits", "skip_bool_tensors"], options.FLAG)


class Vulkan(Backend):
    options = tuple(OPTIONS)

    def __init__(self, compile_options: dict[str, Any]) -> None:
        self._compile_options = compile_options

    def partitioners(self) -> list[Any]:
        return [vulkan_partitioner.VulkanPartitioner(dict(self._compile_options))]

    def script_lines(self) -> ScriptLines:
        return ScriptLines(
            imports=(f"from {vulkan_partitioner.__name__} import VulkanPartitioner",),
            partitioners=(f"VulkanPartitioner({self._compile_options!a})",),
        )

    def quantizer(self, number_format: Format) -> Any:
        """Vulkan's quantizer has no static scales. Its static int8 shaders expect XNNPACK's."""
        if number_format.is_dynamic:
            from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

            config = vulkan.get_symmetric_quantization_config(is_dynamic=True)
            return vulkan.VulkanQuantizer().set_global(config)
        return Portable().quantizer(number_format)

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        return refusing(partitioner, hooks.IS_SUPPORTED, kept)

    def collect_refusals(self) -> AbstractContextManager[dict[str, str]]:
        return logged_refusals(hooks.REFUSE_NODE, name_operator=True)

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator | None]:
        with _keep_handles(), shortcuts.take("vulkan"):
            manager = partition()
        return finish(manager), None


@contextmanager
def _keep_handles() -> Iterator[None]:
    """Add each operator's true debug handles to the delegate map. The .pte is the same."""
    chain: list[tuple[str, int | None]] = []  # each operator's target and handle

    def note_chain(build_graph: Any, builder: Any) -> Any:
        nodes = builder.program.graph.nodes
        calls = [node for node in nodes if node.op == "call_function"]
        computing = [node for node in calls if graph.call_of(node) is node]
        chain[:] = [(graph.target(node), node.meta.get("debug_handle")) for node in computing]
        return build_graph(builder)

    def preprocess_and_map(preprocess: Any, program: Any, compile_specs: Any) -> Any:
        given = Graph()  # a copy, since the passes work in place
        given.graph_copy(program.graph, {})
        with graph.inheriting("debug_handle"):
            result = preprocess(program, compile_specs)
        result.debug_handle_map = {**result.debug_handle_map, **_handle_map(chain, given)}
        return result

    with wrap(hooks.BUILD_GRAPH, note_chain), wrap(hooks.PREPROCESS, preprocess_and_map):
        yield


def _handle_map(chain: list[tuple[str, int | None]], given: Graph) -> dict[str, tuple[int, ...]]:
    """A fused operator has only the handle of its pattern's last node, so the others are added."""
    node_of_handle = {node.meta.get("debug_handle"): node for node in given.nodes if computes(node)}
    # A quantize node may have a handle of its own, and end a pattern.
    for node in filter(graph.converts, given.nodes):
        node_of_handle.setdefault(node.meta.get("debug_handle"), node)
    surviving = {handle for target, handle in chain if not overhead_of(target)}
    found = {}
    for place, (target, handle) in enumerate(chain):
        handles = [] if handle is None else [handle]
        if handle is not None and handle in node_of_handle and _is_fused(target):
            handles += _fused_handles(node_of_handle[handle], surviving)
        found[key(place)] = tuple(dict.fromkeys(handles))
    return found


def _is_fused(target: str) -> bool:
    return target.startswith("et_vk.") and not overhead_of(target)


def _fused_handles(last: Node, surviving: set[int | None]) -> list[int]:
    """The handles of the nodes before `last` that were fused into its operator."""
    handles, seen = [], set()
    waiting = list(last.all_input_nodes)
    while waiting:
        node = waiting.pop()
        if node in seen or node.op != "call_function":
            continue
        seen.add(node)
        handle, op = node.meta.get("debug_handle"), graph.op(graph.call_of(node))
        if computes(node) and handle != last.meta["debug_handle"]:
            if handle in surviving or op in operators.FUSABLE:
                continue
            if handle is not None and operators.category(op) != "data movement":
                handles.append(handle)
        waiting += node.all_input_nodes
    return handles


def backend(recipe: Recipe) -> Backend:
    options.check(recipe, OPTIONS)
    return Vulkan({name: recipe.options[name] for name in OPTIONS if name in recipe.options})
