"""Arm's Cortex-M with CMSIS-NN operators. Their reference kernels run it, so it needs no board."""

from etprof.errors import EtprofError
from etprof.lowering.backends import options
from etprof.lowering.backends.backend import Backend
from etprof.records.recipe import Recipe
from etprof.upstream import toolchain

INSTALL = 'pip install "executorch[ethos-u]"'
DEFAULT_CORE = "cortex-m55"
_NUMBERS = ("0", "0plus", "3", "4", "7", "23", "33", "35p", "55", "85")
CORES = tuple(f"cortex-m{number}" for number in _NUMBERS)
RESTORE_MARKS_SOURCE = '''\
def restore_marks(node):
    """Arm's quantizers mark the nodes that they quantize, and saving a graph drops the marks."""

    def is_a(other, kind):
        return f"quantized_decomposed.{kind}" in str(other.target)

    follows = any(is_a(source, "dequantize") for source in node.all_input_nodes)
    if follows or any(is_a(user, "quantize") for user in node.users):
        node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}'''


def check_version() -> None:
    if toolchain.check_pair().startswith("executorch 1.5"):
        cause = "the Cortex-M kernels need executorch 1.6"
        raise EtprofError("Choosing the backend", cause, toolchain.INSTALL)


def backend(recipe: Recipe) -> Backend:
    core = DEFAULT_CORE if recipe.backend == "cortex-m" else recipe.backend
    if core not in CORES:
        advice = f"cortex-m, or one of {', '.join(CORES)}"
        raise EtprofError("Choosing the backend", f"there is no core {core!r}", advice)
    has_kernels = recipe.format.calibrates and recipe.format.scale_per == "channel"
    if recipe.format.is_known and not has_kernels:
        cause = f"the CMSIS-NN kernels have no form for {recipe.base}"
        advice = "int8, or a CortexMQuantizer of your own; backend='portable' runs float"
        raise EtprofError("Choosing the recipe", cause, advice)
    if recipe.keep_portable:
        cause = "a Cortex-M program has no delegate for keep_portable to leave a layer out of"
        raise EtprofError("Choosing the recipe", cause, "keep_float=[...], which runs it portable")
    options.check(recipe, options.MICROCONTROLLER)
    check_version()
    if not toolchain.version("tosa-tools"):
        cause = f"a Cortex-M build {toolchain.describe_need('tosa-tools')}"
        raise EtprofError("Choosing the backend", cause, INSTALL)

    from etprof.lowering.backends.cortex_m.kernels import CortexM

    return CortexM(core, recipe.options)
