"""Changes to the graph that keep the model's function and its layer ids, and make it faster.

A new rewrite is two functions, an entry in `REWRITES`, and a row in docs/cures.md.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

from etprof.lowering.rewrites import attention, constants, forms, layouts, padding, sharing, views
from etprof.model import graph
from etprof.records.recipe import FOLD_CONSTANTS

UNSHARE = "unshared-weights"


@dataclass(frozen=True)
class Rewrite:
    find: Callable[[Graph], list[Node]]  # the calls that it can change
    change: Callable[[list[Node]], None]


# In the order that they are applied. Folding comes early, so that it claims all that is constant;
# but after attention, whose mask may be.
REWRITES = {
    "plain-attention": Rewrite(attention.find, attention.change),
    FOLD_CONSTANTS: Rewrite(constants.find, constants.change),
    "pooled-mean": Rewrite(forms.find_means, forms.change_means),
    "last-axis-softmax": Rewrite(forms.find_softmaxes, forms.change_softmaxes),
    "batched-matmul": Rewrite(forms.find_matmuls, forms.change_matmuls),
    "broadcast-upsample": Rewrite(forms.find_upsamplings, forms.change_upsamplings),
    "multiplied-power": Rewrite(forms.find_powers, forms.change_powers),
    "sliced-padding": Rewrite(padding.find_pads, padding.change_pads),
    "padded-pool": Rewrite(padding.find_pools, padding.change_pools),
    "plain-views": Rewrite(views.find, views.change),
    UNSHARE: Rewrite(sharing.find, sharing.change),
}


def apply(module: GraphModule, names: Collection[str]) -> list[str]:
    """Apply the named rewrites, and return those that changed something."""
    applied = []
    laid_out = layouts.at_risk(module.graph) if names else []
    for name, rewrite in REWRITES.items():
        if name in names and (nodes := rewrite.find(module.graph)):
            rewrite.change(nodes)
            applied.append(name)
    for node in laid_out:
        if node.users:  # else it was folded
            layouts.restore(node)
    for weight in module.graph.find_nodes(op="get_attr"):
        if not weight.users:
            module.graph.erase_node(weight)
    module.recompile()
    return applied


def survey(module: GraphModule) -> dict[str, str]:
    """For each call that a rewrite can change, by its provenance's name, the first such rewrite.

    Folding also counts for the layers whose weights it computes, since it frees them.
    """
    found: dict[str, str] = {}
    for name, rewrite in REWRITES.items():
        nodes = rewrite.find(module.graph)
        if name == FOLD_CONSTANTS:
            nodes += constants.freed_layers(nodes)
        for node in nodes:
            found.setdefault(graph.provenance(node).name, name)
    return found
