"""Checks that a rewrite suggested by a speed finding really gets its layer delegated.

Lowering the whole model again would double a profile's time. So the layer is cut out of the graph,
rewritten, and given to the backend's partitioners alone.
"""

import math
from contextlib import suppress

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import fallback, speed, weights
from etprof.lowering import rewrites
from etprof.lowering.built_program import Built
from etprof.lowering.recipes import Blueprint
from etprof.lowering.rewrites import constants, editing
from etprof.model import graph
from etprof.records.measurement import RewriteCheck
from etprof.records.recipe import FOLD_CONSTANTS
from etprof.upstream import private, shortcuts

# The rules that can offer a rewrite.
_RULES = (fallback.fallback, speed.constant_work, speed.slower_than_pytorch, weights.left_in_float)
_NO_WORK = ("input", "weight", "aten.view_copy.default")  # the runtime's views copy nothing


def add_checks(built: Built, blueprint: Blueprint | None = None) -> Built:
    """Check each rewrite that a finding offers. Pass `blueprint` if `built` has no graphs."""
    blueprint = built.graphs.blueprint if built.graphs else blueprint
    if not blueprint or not built.measurement.rewritable:
        return built
    evidence = Evidence(built.measurement)
    offers = {}
    for rule in _RULES:
        for finding in rule(evidence):
            rewrite = fallback.open_rewrite(evidence, finding.layer)
            if finding.recipe and rewrite in finding.recipe.rewrites:
                offers[finding.layer] = rewrite
    if not offers:
        return built

    checks: dict[str, RewriteCheck] = {}
    # Repeated blocks have identical layers, so check each only once.
    by_signature: dict[str, RewriteCheck] = {}
    with shortcuts.take("lowering"):
        module = blueprint.subject.program.module(check_guards=False)
        nodes = [node for node in reversed(module.graph.nodes) if node.op == "call_function"]
        by_name = {graph.provenance(node).name: node for node in nodes}
        for layer, rewrite in offers.items():
            # Some layers cannot be exported alone. The finding then says that the rewrite was not
            # tried.
            with suppress(Exception):
                node = by_name[evidence.calls[layer].node]
                signature = layer if rewrite == FOLD_CONSTANTS else _signature(node)
                if signature not in by_signature:
                    by_signature[signature] = _check(blueprint, module, node, rewrite)
                checks[layer] = by_signature[signature]
    return built.with_fields(rewrite_checks=checks)


def _signature(node: Node) -> str:
    """Describe the call's operator and arguments, so that identical layers compare equal."""

    def describe(source: Node) -> str:
        value = editing.value_of(source)
        return f"{source.op} {value.shape} {value.dtype}"

    return f"{node.target} {torch.fx.map_arg((node.args, node.kwargs), describe)}"


def _check(blueprint: Blueprint, module: GraphModule, layer: Node, rewrite: str) -> RewriteCheck:
    calls, added_bytes = {layer}, 0
    if rewrite == FOLD_CONSTANTS:
        folded, added_bytes = constants.find(module.graph), constants.added_bytes(module.graph)
        if layer in folded:
            return RewriteCheck(frees=True, added_bytes=added_bytes)  # it no longer runs at all
        calls = _with_sources(layer, {*folded, *constants.layers_with_folded_weights(folded)})
    excerpt = _excerpt(module, calls, layer)
    rewrites.apply(excerpt, [*blueprint.recipe.rewrites, rewrite])
    return RewriteCheck(_is_mostly_delegated(_export(excerpt), blueprint), added_bytes)


def _with_sources(node: Node, among: set[Node]) -> set[Node]:
    """Return `node`, and the nodes of `among` that compute its weights or are fused with it."""
    found, waiting = set(), [node]
    while waiting:
        reader = waiting.pop()
        found.add(reader)
        for source in among.intersection(reader.all_input_nodes) - found:
            is_earlier_layer = editing.weights(source) and source not in editing.weights(reader)
            if not is_earlier_layer or graph.op(reader) == "batch_norm":
                waiting.append(source)
    return found


def _excerpt(module: GraphModule, calls: set[Node], result: Node) -> GraphModule:
    """Copy `calls` into a new graph, whose inputs are the values they read from other calls."""
    excerpt = Graph()
    copies: dict[Node, Node] = {}
    sources = {source for call in calls for source in call.all_input_nodes} - calls
    for node in module.graph.nodes:
        if node in sources and node.op != "get_attr":
            copies[node] = excerpt.placeholder(f"input_{len(copies)}")
            copies[node].meta["val"] = editing.value_of(node)
    for node in module.graph.nodes:
        if node in calls or (node in sources and node.op == "get_attr"):
            copies[node] = excerpt.node_copy(node, copies.__getitem__)
    excerpt.output(copies[result])
    return GraphModule(module, excerpt)


def _export(excerpt: GraphModule) -> ExportedProgram:
    """Export the excerpt with the layer's own input shapes, keeping dynamic sizes dynamic."""
    inputs, dynamic_shapes = [], []
    for node in excerpt.graph.find_nodes(op="placeholder"):
        value = editing.value_of(node)
        inputs.append(torch.empty([*map(editing.example_size, value.shape)], dtype=value.dtype))
        sizes = enumerate(value.shape)
        dynamic_shapes.append({axis: Dim.AUTO for axis, size in sizes if type(size) is not int})
    return torch.export.export(excerpt, tuple(inputs), dynamic_shapes=tuple(dynamic_shapes))


def _is_mostly_delegated(program: ExportedProgram, blueprint: Blueprint) -> bool:
    """Return whether the delegate computes most tensor elements. A mask, say, may stay outside."""
    from executorch.exir import to_edge_transform_and_lower

    config = private.unchecked_edge_config()
    with blueprint.backend.take_shortcuts():
        partitioners = blueprint.backend.partitioners()
        edge = to_edge_transform_and_lower(program, partitioner=partitioners, compile_config=config)
    inside, outside = 0, 0
    for node in graph.nodes(edge.exported_program()):
        values = math.prod(node.shape or ())
        if node.target in _NO_WORK:
            continue
        if "/" in node.name:  # `graph.nodes` puts a "/" in the names of delegated nodes
            inside += values
        else:
            outside += values
    return outside <= inside
