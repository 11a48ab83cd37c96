"""Writes a program's ETRecord."""

import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from etprof import background
from etprof.devices import worker
from etprof.errors import EtprofError
from etprof.formats import etrecord
from etprof.formats.folder import Folder
from etprof.lowering.built_program import Built
from etprof.lowering.to_executorch import Graphs
from etprof.upstream import shortcuts

_SUFFIX = ".etrecord"
_LARGE_BYTES = 16 << 20  # with fewer weights, starting a helper takes as long as the writing


def write(graphs: Graphs, folder: Folder) -> Path:
    try:
        with folder.create(_SUFFIX) as path:
            _save(graphs, path)
    except EtprofError as error:
        advice = (
            "etprof.profile, which does not need the file; ExecuTorch cannot serialize every graph"
        )
        raise EtprofError(error.stage, error.cause, advice, kind=error.kind) from error.__cause__
    return folder.file(_SUFFIX)


def add_etrecord(built: Built) -> Built:
    """Write the file if the program still needs it. A failure only leaves a note."""
    if not built.needs_etrecord:
        return built
    assert built.graphs
    try:
        return _with_file(built, write(built.graphs, built.folder))
    except EtprofError as error:
        reason = error.cause.splitlines()[-1]
        note = f"There is no ETRecord, since ExecuTorch could not write one: {reason}"
        return _with_file(built, None, note)


def add_etrecord_during(step: Callable[[Built], Built], built: Built) -> Built:
    """`add_etrecord`, in a helper if that is faster, and `step`, which must time nothing."""
    if not built.needs_etrecord or not built.graphs:
        return step(built)
    weight_bytes = built.graphs.blueprint.subject.weight_bytes
    if weight_bytes < _LARGE_BYTES or not background.count_helpers(weight_bytes):
        return step(add_etrecord(built))
    # The helper writes to a folder of its own, so that it leaves no draft in `out` if it is killed.
    graphs, scratch = built.graphs, Folder()

    def try_writing() -> None:
        with suppress(EtprofError):
            write(graphs, scratch)

    try:
        built, _ = background.run_all([partial(step, built), try_writing], helpers=1)
        with suppress(EtprofError):
            with built.folder.create(_SUFFIX) as path:
                shutil.move(scratch.file(_SUFFIX), path)
            return _with_file(built, built.folder.file(_SUFFIX))
    finally:
        scratch.discard()
    return add_etrecord(built)


def _with_file(built: Built, path: Path | None, *notes: str) -> Built:
    """The methods of a program share the file."""
    others = {name: _with_file(each, path, *notes) for name, each in built.other_methods.items()}
    built = replace(built, needs_etrecord=False, other_methods=others)
    return built.with_files(etrecord=path).with_notes(*notes)


def _save(graphs: Graphs, path: Path) -> None:
    """The ETRecord gets the float graph, which still has layers that quantization folds away."""
    record, subject = graphs.record, graphs.blueprint.source
    record.exported_program, record.export_graph_id = subject.program, id(subject.program.graph)
    record.update_representative_inputs(graphs.blueprint.subject.tracing_example.flat())
    with shortcuts.take("saving"):
        record.save(path)
    comment = etrecord.COMMENT_PREFIX + graphs.blueprint.applied_recipe().to_json().encode()
    if len(comment) <= zipfile.ZIP_MAX_COMMENT:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = comment
    worker.trim_heap()
