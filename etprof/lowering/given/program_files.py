"""Reads an ETDump, an ETRecord and a .pte, or any of them, into one measurement, without torch."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from etprof.analysis.attribution import calls, file_matching, run_selection, sizes
from etprof.analysis.recipes import likely_recipe
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats import bundled, etdump, etrecord, files
from etprof.formats.files import FilePath
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Lowering
from etprof.records.measurement import Measurement


@dataclass(frozen=True)
class ProgramFiles:
    """The files of a program that was lowered elsewhere, and what was read from them."""

    measurement: Measurement
    artifacts: Artifacts
    lowering: Lowering | None = None
    cases: tuple[bundled.Case, ...] = ()

    def described(self) -> Measurement:
        """The measurement from the files alone, with a note if its dynamic sizes are unknown."""
        if self.lowering and sizes.is_dynamic(self.lowering):
            return replace(self.measurement, notes=(*self.measurement.notes, sizes.UNKNOWN))
        return self.measurement


def check_kinds(**given: FilePath | None) -> dict[str, Any]:
    """The paths that were given, each checked to be the kind of file that its keyword names."""
    paths = {kind: path for kind, path in given.items() if path is not None}
    return {kind: files.expect(path, kind).resolve() for kind, path in paths.items()}


def gather(
    out: FilePath | None, debug_buffer: FilePath | None, **given: FilePath | None
) -> Artifacts:
    """The files that `inspect` was given. A bundled program is unpacked into `out`."""
    pte = given["pte"]
    if pte is not None and files.kind_of(pte) == "bpte":
        folder = Folder(out, Path(pte).stem)
        given["pte"], _ = bundled.unpack(pte, folder)
    paths = check_kinds(**given)
    if paths.keys() <= {"ptd"}:
        advice = "pass etdump=, etrecord= or pte="
        raise EtprofError("Reading the arguments", "there is no file to inspect", advice)
    if debug_buffer is not None:
        if "etdump" not in paths:
            cause = "a debug buffer means nothing without its dump"
            raise EtprofError("Reading the arguments", cause, "pass etdump=")
        paths["debug_buffer"] = files.existing(debug_buffer).resolve()
        etdump.read_tensors(paths["etdump"], debug_buffer)  # raises if it is another dump's
    return Artifacts(**paths)


def read(
    artifacts: Artifacts,
    method: str | None,
    dump: etdump.Dump | None = None,
    dump_runs: run_selection.RunChoice = None,
    to_run: bool = False,
) -> ProgramFiles:
    """Read the files, and raise if they are from different builds. `dump` is the opened ETDump."""
    checks = _checks_by_method(artifacts) if dump else {}
    if dump and not method:
        method = _method_of(dump, dump_runs, checks)
    program, lowering = None, None
    if artifacts.pte:
        method_matters = bool(to_run or dump or artifacts.etrecord)
        program = programs.read(artifacts.pte, method, strict=method_matters)
        method = program.methods[0].name
    title = next(iter(artifacts.paths().values())).stem
    measurement = Measurement(title, program=program)

    if artifacts.etrecord:
        lowering = etrecord.read(artifacts.etrecord, method)
        with files.reading(artifacts.etrecord):
            found, links, _ = calls.link(sizes.resize_lowering(lowering, None))
            recipe = likely_recipe(lowering)
            measurement = replace(measurement, calls=found, links=links, recipe=recipe)
            if measurement.method:
                file_matching.check_record(lowering, measurement.method)
    if dump:
        check = partial(
            file_matching.check_dump, method=measurement.method, links=measurement.links
        )
        if lowering and not program:
            check = partial(file_matching.check_dump_against_record, lowering=lowering)
        elif method and not program and dump_runs is None:
            _refuse_ambiguous_runs(dump, method)
        others = {name: each for name, each in checks.items() if name != (method or "forward")}
        measurement = replace(
            measurement, trace=run_selection.select(dump, dump_runs, check, others)
        )
    return ProgramFiles(measurement, artifacts, lowering)


def _checks_by_method(artifacts: Artifacts) -> dict[str, run_selection.Check]:
    """For each method, a check of whether a run in the ETDump ran that method."""
    if artifacts.pte:
        return run_selection.checks_for(programs.read_all(artifacts.pte).methods)
    record = artifacts.etrecord
    if not record or len(names := etrecord.methods(record)) < 2:
        return {}
    check = file_matching.check_dump_against_record
    return {name: partial(check, lowering=etrecord.read(record, name)) for name in names}


def _method_of(
    dump: etdump.Dump, dump_runs: run_selection.RunChoice, checks: dict[str, run_selection.Check]
) -> str | None:
    """An ETDump does not name its method, so find the one method that its runs fit."""
    if not checks:
        return None
    with files.reading(dump.file):
        fitting = run_selection.methods_in(dump, dump_runs, checks)
    if len(fitting) > 1 and "forward" not in fitting:
        cause = f"the dump's runs fit {len(fitting)} of the program's methods"
        raise EtprofError("Choosing the method", cause, f"method= one of {fitting}")
    return fitting[0] if len(fitting) == 1 else None


def _refuse_ambiguous_runs(dump: etdump.Dump, method: str) -> None:
    kinds = dump.kinds(range(len(dump.totals)))
    if sum(bool(dump.trace(kind[:1]).events) for kind in kinds) > 1:
        cause = f"the dump has several kinds of run, and does not say which are of {method!r}"
        raise EtprofError("Choosing the runs", cause, "pass pte=, or pick them with dump_runs=")


def recorded_threads(artifacts: Artifacts) -> int | None:
    """The thread count that an ETDump was recorded with, if etprof recorded it."""
    stamp = etdump.stamp(artifacts.etdump) if artifacts.etdump else ""
    threads = stamp.rpartition("threads=")[2]
    return int(threads) if threads.isdecimal() else None
