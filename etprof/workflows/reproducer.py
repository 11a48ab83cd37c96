"""`Profile.reproducer`, which needs the toolchain that a result otherwise does without."""

from pathlib import Path

from etprof.analysis.tables import Tables
from etprof.formats.files import FilePath
from etprof.formats.folder import check_out
from etprof.workflows.setup.isolation import isolate


def write(tables: Tables, layer: str, etrecord: Path, folder: FilePath) -> Path:
    check_out(folder)
    with isolate(steps=1) as progress:
        from etprof.lowering import reproducer

        progress("Writing and running the script")
        return reproducer.write(tables, layer, etrecord, folder)
