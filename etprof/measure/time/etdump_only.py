"""Runs a program only to write its ETDump, for `etprof.generate_etdump`."""

import atexit
from pathlib import Path

from etprof.delegates import programs
from etprof.devices.remote.runner import BUILD_ADVICE
from etprof.devices.session import Runnable
from etprof.errors import EtprofError
from etprof.formats import files
from etprof.formats.files import FilePath
from etprof.formats.folder import Artifacts, Folder
from etprof.lowering.built_program import Plan
from etprof.measure.time import interleaving
from etprof.measure.time.timing_loop import time_one_step
from etprof.model import inputs
from etprof.model.inputs import Batch
from etprof.model.workload import arrays_of


def read_runnable(pte: FilePath | Artifacts, ptd: FilePath | None, method: str | None) -> Runnable:
    if isinstance(pte, Artifacts):
        pte = pte.need("pte", "Loading the program", "pass a path")
    weights = None if ptd is None else files.expect(ptd, "ptd")
    return Runnable(files.existing(pte), programs.read(pte, method), weights)


def write_dump(runnable: Runnable, example: Batch | None, plan: Plan, out: FilePath | None) -> Path:
    """Without `out`, the dump lasts until Python exits."""
    method = runnable.program.methods[0]
    example = inputs.ordered(example or inputs.made_up(method), method)
    scenario = [runnable.call(arrays_of(example))]
    plan.progress("Timing")
    with Folder(out, runnable.pte.stem, only=".etdp").discarded_on_failure() as folder:
        with plan.connection.open(runnable, plan.threads) as session:
            first_ms = time_one_step(session, scenario, 1)
            if not session.traces:
                raise EtprofError("Tracing", "the runner has no event tracer", BUILD_ADVICE)
            runs = plan.runs or interleaving.default_runs(*first_ms)
            session.trace(scenario, runs)
            (recording,) = session.collect_traces()
        assert recording.etdump
        with folder.create(".etdp") as path:
            path.write_bytes(recording.etdump)
    if out is None:
        atexit.register(folder.discard)
    return folder.file(".etdp")
