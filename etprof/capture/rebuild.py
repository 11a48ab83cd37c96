"""Builds again, from the float model, a program that was lowered elsewhere, so that it can be probed.

An ETRecord's weights are pickled, so they are not read; its quantization scales are plain numbers, and are copied.
The result is a guess, and is trusted only once its outputs prove to be those of the shipped program.
"""

from collections import defaultdict

from etprof.analysis import operators
from etprof.analysis.recipes import likely_recipe
from etprof.capture import graph, lowering, recipes
from etprof.capture.export import Subject
from etprof.errors import EtprofError
from etprof.records.graph import Lowering
from etprof.records.program import PORTABLE, XNNPACK
from etprof.records.recipe import Recipe


def build(subject: Subject, record: Lowering, recipe: Recipe | None) -> lowering.Build:
    recipe = recipe or likely_recipe(record)
    if isinstance(recipe.backend, str) and recipe.backend not in (XNNPACK, PORTABLE):
        raise EtprofError("Building the probe", f"etprof cannot lower to {recipe.backend} again")
    blueprint = recipes.Blueprint(subject, *recipes.resolve(recipe, None), [subject.example])
    built = recipes.apply(blueprint)
    scales = defaultdict(list)
    for node in record.edge:
        if node.quantization and operators.conversion(node.target) == "quantize":
            scales[node.provenance.name].append(node.quantization)
    quantizers = [
        node
        for node in built.graph.nodes
        if graph.is_static_quantize(node) and built is not subject.program
    ]
    stated = {
        node: found.pop(0) for node in quantizers if (found := scales[graph.provenance(node).name])
    }
    # Lowering drops the quantize node after a dropout. It shared an observer, so it follows those with its scale.
    shared = {node.args[1:3]: scale for node, scale in stated.items()}
    for quantize in quantizers:
        scale = stated.get(quantize) or shared.get(quantize.args[1:3], quantize.args[1:3])
        for each in (quantize, *quantize.users):
            each.args = (each.args[0], *scale, *each.args[3:])
    built.graph_module.recompile()
    return lowering.build(blueprint, built)
