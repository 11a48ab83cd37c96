"""Checks that this machine's runtime has a program's delegates, when no device was named."""

from dataclasses import replace

from etprof.analysis.words import listed
from etprof.delegates import reader_for
from etprof.devices import local
from etprof.lowering.built_program import Built, Plan
from etprof.records.recipe import DEFAULT_BACKEND


def check_host(built: Built, plan: Plan) -> Built:
    """A missing delegate is only a note, since the build still shows which layers it takes."""
    method = built.measurement.method
    if plan.connection.address or not method or not built.graphs or built.is_simulated:
        return built
    delegates = [each for each in method.instructions if each.delegated]
    needed = {each.name for each in delegates if each.backend != DEFAULT_BACKEND}
    if not needed:  # every executorch wheel has XNNPACK, so there is no need to ask the runtime
        return built
    with local.start_runtime(plan.threads) as runtime:
        missing = sorted(needed.difference(runtime.backends))
    if not missing:
        return built
    titles = listed([reader_for(name).title for name in missing])
    return replace(built, can_run=False).with_notes(
        f"The program was not run here, since this machine's runtime has no {titles}. For its "
        "times and errors, pass device= with a runner that includes it. An ETDump from such a "
        "runner gives the times, but no errors."
    )
