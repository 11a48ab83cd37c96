"""`Profile.reproducer`, which needs the toolchain that a result otherwise does without."""

from pathlib import Path

from etprof.analysis.tables import Tables
from etprof.capture import toolchain
from etprof.formats.files import FilePath
from etprof.formats.folder import check_out


def write(tables: Tables, layer: str, etrecord: Path, folder: FilePath) -> Path:
    check_out(folder)
    with toolchain.isolate(steps=1) as progress:
        from etprof.capture import reproducing

        progress("Writing and running the script")
        return reproducing.write(tables, layer, etrecord, folder)
