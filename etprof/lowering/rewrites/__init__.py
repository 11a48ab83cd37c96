"""Graph rewrites: they make a model faster, and keep its function and its layer ids.

To add one, write a function that finds its nodes and one that changes them. Then add an entry to
`REWRITES`, and a row to docs/cures.md.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from etprof.lowering.rewrites import attention, constants, editing, layouts, padding, sharing, views
from etprof.lowering.rewrites import operator_forms as forms
from etprof.model import graph
from etprof.records.recipe import FOLD_CONSTANTS, UNSHARE

aten = torch.ops.aten


@dataclass(frozen=True)
class Rewrite:
    find: Callable[[Graph], list[Node]]  # returns the nodes that the rewrite can change
    change: Callable[[list[Node]], None]


def _for_operator(
    target: object, fits: Callable[[Node], bool], change: Callable[[Node], None]
) -> Rewrite:
    """A rewrite that changes the calls of one operator, each by itself.

    It takes only calls on floats of a fixed shape, because XNNPACK cannot reshape any others.
    """

    def find(fx_graph: Graph) -> list[Node]:
        calls = fx_graph.find_nodes(op="call_function", target=target)
        return [node for node in calls if editing.is_on_fixed_floats(node) and fits(node)]

    def change_all(nodes: list[Node]) -> None:
        for node in nodes:
            change(node)

    return Rewrite(find, change_all)


# Rewrites are applied in this order. Constant folding comes early, so that no other rewrite works
# on a constant. It comes after attention, because that rewrite can make a constant from the mask.
REWRITES = {
    "plain-attention": Rewrite(attention.find, attention.change),
    FOLD_CONSTANTS: Rewrite(constants.find, constants.change),
    "pooled-mean": _for_operator(aten.mean.dim, forms.mean_fits, forms.change_mean),
    "last-axis-softmax": _for_operator(aten.softmax.int, forms.softmax_fits, forms.change_softmax),
    "batched-matmul": _for_operator(aten.matmul.default, forms.matmul_fits, forms.change_matmul),
    "broadcast-upsample": _for_operator(
        aten.upsample_nearest2d.vec, forms.upsample_fits, forms.change_upsample
    ),
    "multiplied-power": Rewrite(forms.find_powers, forms.change_powers),
    "sliced-padding": _for_operator(aten.pad.default, padding.pad_fits, padding.change_pad),
    "padded-pool": _for_operator(aten.avg_pool2d.default, padding.pool_fits, padding.change_pool),
    "pool-as-2d": _for_operator(
        aten.max_pool1d.default, padding.pool_1d_fits, padding.change_pool_1d
    ),
    "plain-views": Rewrite(views.find, views.change),
    UNSHARE: Rewrite(sharing.find, sharing.change),
}


def apply(module: GraphModule, names: Collection[str]) -> list[str]:
    """Apply the named rewrites, and return those that changed something."""
    applied = []
    stride_sensitive = layouts.find_stride_sensitive(module.graph) if names else []
    for name, rewrite in REWRITES.items():
        if name in names and (nodes := rewrite.find(module.graph)):
            rewrite.change(nodes)
            applied.append(name)
    for node in stride_sensitive:
        if node.users:  # a node without users was folded into a constant
            layouts.restore(node)
    for weight in module.graph.find_nodes(op="get_attr"):
        if not weight.users:
            module.graph.erase_node(weight)
    module.recompile()
    return applied


def survey(module: GraphModule) -> dict[str, str]:
    """Map the provenance name of each call to the first rewrite that can change the call.

    Constant folding also counts for a layer whose weights it would compute in advance, because a
    delegate can then take that layer.
    """
    found: dict[str, str] = {}
    for name, rewrite in REWRITES.items():
        nodes = rewrite.find(module.graph)
        if name == FOLD_CONSTANTS:
            nodes += constants.layers_with_folded_weights(nodes)
        for node in nodes:
            found.setdefault(graph.provenance(node).name, name)
    return found
