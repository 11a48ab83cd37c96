"""Converts a graph whose layers take formats of different kinds, such as 8da4w beside int8."""

from torch.export import ExportedProgram

from etprof.lowering.recipes import fp16, int4, pt2e
from etprof.lowering.recipes.blueprint import Blueprint


def apply(blueprint: Blueprint) -> ExportedProgram:
    """Each step changes only the layers of its own formats."""
    module = blueprint.module()
    example, batches = blueprint.subject.tracing_example, blueprint.calibration
    if blueprint.recipe.base_format.is_float16:
        fp16.convert(module, blueprint)
        example = example.map(fp16.input_to_half)
        batches = (batch.map(fp16.input_to_half) for batch in batches)
    if any(number_format.has_quantizer for number_format in blueprint.formats):
        module = pt2e.quantized(module, blueprint, batches)
    # This comes last, because PT2E cannot look into the modules that it adds.
    int4.convert(module, blueprint)
    return blueprint.subject.export(module, example)
