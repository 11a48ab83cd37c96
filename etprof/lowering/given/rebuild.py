"""Builds again, from the float model, a program that was lowered elsewhere, to probe it.

An ETRecord's weights are pickled, so they are not read. Its quantization scales are plain numbers,
and are copied. The result is a guess, trusted only once its outputs prove to be the program's.
"""

import filecmp
from collections import defaultdict
from dataclasses import replace

from torch.export import ExportedProgram

from etprof.analysis import operators
from etprof.analysis.recipes import likely_recipe
from etprof.delegates import readers_of
from etprof.errors import EtprofError, stage
from etprof.lowering import build, recipes, to_executorch
from etprof.lowering.built_program import Built
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.workload import Workload
from etprof.records.graph import Lowering

_SAME_BUILD = (
    "pass the backend=, recipe= and calibration= that made it; or pass the quantized model in its "
    "place, with backend= and reference="
)


def lower_again(subject: Subject, built: Built) -> to_executorch.Graphs:
    assert built.lowering
    guess = built.artifacts.recipe or likely_recipe(built.lowering)
    # A file has only the names of the passes. If they changed no value, the guess still holds.
    guess = replace(guess, passes=tuple(filter(callable, guess.passes)))
    try:
        recipe, backend = recipes.resolve(guess, None)
    except EtprofError as error:
        cause = f"etprof cannot lower to {guess.backend} again"
        raise EtprofError("Building the probe", cause) from error
    blueprint = recipes.Blueprint(subject, recipe, backend, [subject.example])
    quantized = recipes.apply(blueprint)
    if quantized is not subject.program:
        _copy_scales(built.lowering, quantized)
    graphs = to_executorch.lower(blueprint, quantized)[1]
    to_executorch.free_memory()
    return graphs


def needs_simulator(built: Built) -> bool:
    """Whether nothing can run the program as it is, and no dump has its times."""
    method = built.measurement.method
    if method is None or built.measurement.trace:
        return False
    return any(reader.needs_simulator for reader in readers_of(method))


def build_again(workload: Workload, built: Built) -> Built:
    """A simulator comes only with a build. So this builds the same program, byte for byte."""
    assert workload.subject and built.artifacts.pte
    stated = built.artifacts.recipe or built.measurement.recipe
    with stage("Building the program again", _SAME_BUILD):
        try:
            recipe, backend = recipes.resolve(stated, None)
        except EtprofError as error:
            raise ValueError(f"it does not say how it was built ({error.cause})") from error
        blueprint = recipes.Blueprint(workload.subject, recipe, backend, workload.calibration)
        again = build.build(blueprint, built.folder)
        assert again.artifacts.pte
        if not filecmp.cmp(again.artifacts.pte, built.artifacts.pte, shallow=False):
            raise ValueError("it cannot be run here, and the reference gives another program")
    return again


def _copy_scales(record: Lowering, quantized: ExportedProgram) -> None:
    scales = defaultdict(list)  # each a scale and a zero point
    for each in record.edge:
        if each.quantization and operators.conversion(each.target) == "quantize":
            scales[each.provenance.name].append(each.quantization)
    quantizers = list(filter(graph.is_static_quantize, quantized.graph.nodes))
    stated = {}
    for node in quantizers:
        if waiting := scales[graph.provenance(node).name]:
            stated[node] = waiting.pop(0)

    # Lowering drops the quantize node after a dropout. It shared an observer, so it follows the
    # nodes that had its scale.
    replacements = {node.args[1:3]: scale for node, scale in stated.items()}
    for quantize in quantizers:
        own = quantize.args[1:3]
        scale = stated.get(quantize) or replacements.get(own, own)
        for node in (quantize, *quantize.users):
            node.args = (node.args[0], *scale, *node.args[3:])
    quantized.graph_module.recompile()
