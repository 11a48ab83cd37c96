"""Works out which of ExecuTorch's libraries an app must link to run a program."""

from collections import defaultdict
from typing import Any

from etprof.delegates import reader_for
from etprof.records.program import Library, Program

_RUNTIME = Library("executorch", "runtime")
# The optimized kernels include the portable ones, and are the ones that etprof times.
_CPU_KERNELS = Library("optimized_native_cpu_ops_lib", "kernels_optimized")
# The library that has the kernels of each operator namespace.
_KERNELS = {
    "executorch_prim": _RUNTIME,
    "aten": _CPU_KERNELS,
    "dim_order_ops": _CPU_KERNELS,
    "et_copy": _CPU_KERNELS,
    "quantized_decomposed": Library("quantized_ops_lib", "kernels_quantized"),
    "llama": Library("custom_ops"),
}


def needed_by(program: Program) -> list[dict[str, Any]]:
    """One entry for each library, with the delegates and operators that need it.

    Those of a library that etprof does not know, such as custom operators, are under no name.
    """
    provided: dict[Library | None, set[str]] = defaultdict(set)
    provided[_RUNTIME] = set()
    for method in program.methods:
        for step in method.instructions:
            if not step.control:
                owner = step.name.partition("::")[0]  # a delegate's id, or an operator's namespace
                provided[_KERNELS.get(owner) or reader_for(owner).library].add(step.name)
    return [_entry(library, names) for library, names in provided.items()]


def _entry(library: Library | None, provides: set[str]) -> dict[str, Any]:
    component = library.wheel_component if library else ""
    linker_name = "executorch" if library == _RUNTIME else f"executorch_{component}"
    return {
        "source_target": library.source_target if library else None,
        "wheel_target": f"executorch::{component}" if component else None,
        "wheel_library": linker_name if component else None,
        "provides": sorted(provides),
    }
