"""`etprof.inspect`: the layer table from files. Only with a reference does anything run, or torch load."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from etprof.analysis import belonging, calls
from etprof.analysis.recipes import likely_recipe
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats import bundled, files
from etprof.formats import etdump as dumps
from etprof.formats import etrecord as records
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Links, Lowering
from etprof.records.measurement import Measurement, Trace
from etprof.results.profile import Profile

FilePath = files.FilePath


def inspect(
    etdump: FilePath | None = None,
    etrecord: FilePath | None = None,
    pte: FilePath | None = None,
    *,
    reference: Any = None,
    args: Any = None,
    kwargs: Any = None,
    debug_buffer: FilePath | None = None,
    time_unit: str = "ns",
    clock_hz: float | None = None,
    method: str | None = None,
    ptd: FilePath | None = None,
    recipe: Any = None,
    samples: Any = None,
    metrics: Any = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
) -> Profile:
    """A profile from any of a dump, an ETRecord and a .pte. A .pte alone is described, not run.

    `reference`, the float model, and its `args` add PyTorch's times and the errors: from the `debug_buffer` that the
    dump was written with, or else from running the .pte here.
    """
    if pte is not None and files.kind_of(pte) == "bpte":
        folder = Folder(out, Path(pte).stem)
        pte, _ = bundled.unpack(pte, folder)
    given = {"pte": pte, "etrecord": etrecord, "etdump": etdump, "ptd": ptd}
    paths: dict[str, Any] = {
        kind: files.expect(path, kind).resolve() for kind, path in given.items() if path is not None
    }
    if not paths.keys() - {"ptd"}:
        raise EtprofError(
            "Reading the arguments",
            "there is no file to inspect",
            "pass etdump=, etrecord= or pte=",
        )
    if debug_buffer is not None:
        if etdump is None:
            raise EtprofError(
                "Reading the arguments",
                "a debug buffer means nothing without its dump",
                "pass etdump=",
            )
        paths["debug_buffer"] = files.existing(debug_buffer).resolve()
    artifacts = Artifacts(**paths)
    trace = dumps.read(artifacts.etdump, time_unit, clock_hz) if artifacts.etdump else None
    measurement, lowered = _read(artifacts, trace, method or _method_of(trace, artifacts.pte))
    if reference is None:
        if artifacts.etdump and artifacts.debug_buffer:
            dumps.read_tensors(artifacts.etdump, artifacts.debug_buffer)
        return Profile(measurement, artifacts)

    from etprof.workflows.session import started

    recorded = dumps.stamp(artifacts.etdump).rpartition("threads=")[2] if artifacts.etdump else ""
    threads = int(recorded) if threads is None and recorded.isdecimal() else threads
    with started(
        2,
        args,
        kwargs,
        recipe=recipe,
        samples=samples,
        metrics=metrics,
        threads=threads,
        runs=runs,
        out=out,
    ) as request:
        from etprof.workflows import from_dump

        return from_dump.profile(measurement, artifacts, lowered, reference, request)


def _method_of(trace: Trace | None, pte: Path | None) -> str | None:
    """A dump does not name its method. Of a program's several, it is the one that the dump fits."""
    if not (trace and pte):
        return None
    fitting = []
    for each in programs.read_all(pte).methods:
        try:
            belonging.check_dump(trace, each, Links())
        except EtprofError:
            continue
        fitting += [each.name] * bool(each.instructions)
    return fitting[0] if len(fitting) == 1 else None


def _read(
    artifacts: Artifacts, trace: Trace | None, method: str | None
) -> tuple[Measurement, Lowering | None]:
    program = (
        programs.read(artifacts.pte, method, strict=bool(trace or artifacts.etrecord))
        if artifacts.pte
        else None
    )
    title = next(iter(artifacts.paths().values())).stem
    measurement = Measurement(title, program=program, trace=trace)
    own, lowered = measurement.method, None
    if artifacts.etrecord:
        lowered = records.read(artifacts.etrecord, own.name if own else method)
        with files.reading(artifacts.etrecord):
            found, links, _ = calls.link(lowered)
            measurement = replace(
                measurement, calls=found, links=links, recipe=likely_recipe(lowered)
            )
            if own:
                belonging.check_record(lowered, own)
            elif trace:
                belonging.check_dump_against_record(trace, lowered)
    if trace and own:
        belonging.check_dump(trace, own, measurement.links)
    return measurement, lowered
