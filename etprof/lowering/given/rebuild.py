"""Rebuilds a program that was lowered elsewhere from its float model, to measure layer errors.

An ETRecord's weights are pickled, so etprof does not read them. Its quantization scales are plain
numbers, and are copied. The rebuilt program is trusted only if its outputs match the original's.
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
    # A file has only the names of the user's passes, so they are left out. That does no harm
    # unless they changed a value.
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
    """Whether only a simulator can run the program, and no ETDump gives its times."""
    method = built.measurement.method
    if method is None or built.measurement.trace:
        return False
    return any(reader.needs_simulator for reader in readers_of(method))


def build_again(workload: Workload, built: Built) -> Built:
    """Build the same program again, byte for byte, because only a build creates a simulator."""
    assert workload.subject and built.artifacts.pte
    stated = built.artifacts.recipe or built.measurement.recipe
    with stage("Building the program again", _SAME_BUILD):
        try:
            recipe, backend = recipes.resolve(stated, None)
        except EtprofError as error:
            raise ValueError(
                f"the program does not say how it was built ({error.cause})"
            ) from error
        blueprint = recipes.Blueprint(workload.subject, recipe, backend, workload.calibration)
        again = build.build(blueprint, built.folder)
        assert again.artifacts.pte
        if not filecmp.cmp(again.artifacts.pte, built.artifacts.pte, shallow=False):
            raise ValueError("it cannot be run here, and the reference gives another program")
    return again


def _copy_scales(record: Lowering, quantized: ExportedProgram) -> None:
    scales = defaultdict(list)  # by provenance name, pairs of a scale and a zero point
    for each in record.edge:
        if each.quantization and operators.conversion(each.target) == "quantize":
            scales[each.provenance.name].append(each.quantization)
    quantize_nodes = list(filter(graph.is_static_quantize, quantized.graph.nodes))
    stated = {}
    for node in quantize_nodes:
        if waiting := scales[graph.provenance(node).name]:
            stated[node] = waiting.pop(0)

    # Lowering drops the quantize node after a dropout. That node shared its observer with others,
    # so it gets the same new scale as the nodes that had its old one.
    replacements = {node.args[1:3]: scale for node, scale in stated.items()}
    for quantize in quantize_nodes:
        own = quantize.args[1:3]
        scale = stated.get(quantize) or replacements.get(own, own)
        for node in (quantize, *quantize.users):
            node.args = (node.args[0], *scale, *node.args[3:])
    quantized.graph_module.recompile()
