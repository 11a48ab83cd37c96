"""Core ML, for Apple's devices. Lowering works on any machine that has coremltools."""

from etprof.errors import EtprofError
from etprof.lowering.backends import options
from etprof.lowering.backends.backend import Backend
from etprof.records.recipe import Recipe
from etprof.upstream import toolchain

INSTALL = 'pip install "coremltools>=9"'
OPTIONS = {
    "compute_unit": options.one_of("all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"),
    "deployment_target": options.one_of("iOS15", "iOS16", "iOS17", "iOS18", "iOS26"),
}
_TARGETS_WITHOUT_INT8 = ("iOS15", "iOS16")
_TARGETS_WITH_INT4 = ("iOS18", "iOS26")


def backend(recipe: Recipe) -> Backend:
    if not toolchain.version("coremltools"):
        cause = f"coreml {toolchain.describe_need('coremltools')}"
        raise EtprofError("Choosing the backend", cause, INSTALL)
    options.check(recipe, OPTIONS)
    if recipe.format.is_dynamic:
        cause = f"Core ML has no dynamic scales, so it cannot run {recipe.base}"
        raise EtprofError("Choosing the recipe", cause, "fp16, fp32, int8 or int8-per-tensor")
    target = recipe.options.get("deployment_target")
    if recipe.format.is_known and recipe.format.calibrates and target in _TARGETS_WITHOUT_INT8:
        cause = (
            f"Core ML quantizes activations only from iOS17, so {target} cannot run {recipe.base}"
        )
        advice = "options={'deployment_target': 'iOS17'}, or recipe='fp16'"
        raise EtprofError("Choosing the recipe", cause, advice)
    may_exclude_embeddings = recipe.keep_float or recipe.keep_portable
    has_4_bits = recipe.options.get("embedding_bits") == 4 and not may_exclude_embeddings
    if has_4_bits and target not in _TARGETS_WITH_INT4:
        cause = "Core ML takes 4-bit embeddings only from iOS18"
        advice = "options={'deployment_target': 'iOS18'}"
        raise EtprofError("Choosing the recipe", cause, advice)

    from etprof.lowering.backends.coreml.lowering import CoreMl

    return CoreMl(recipe, tuple(OPTIONS))
