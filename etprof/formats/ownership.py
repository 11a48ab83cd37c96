"""Checks that the files named by a saved profile still come from the run that made it.

If an output folder is emptied and used again, different files get the same names.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from etprof.errors import EtprofError
from etprof.formats import etdump, tensors
from etprof.records.measurement import Measurement

_BLOCK, _MOST_BLOCKS = 1 << 20, 64
_LAYERS_TO_TRY = 4


def checksum(file: Path) -> str:
    """Return the file's size and CRC. For a file over 64 MiB, sample 64 evenly spaced blocks."""
    size, total = file.stat().st_size, 0
    blocks = min(size // _BLOCK + 1, _MOST_BLOCKS)
    with file.open("rb") as stream:
        for start in np.linspace(0, max(size - _BLOCK, 0), blocks, dtype=np.int64):
            stream.seek(int(start))
            total = zlib.crc32(stream.read(_BLOCK), total)
    return f"{size}-{total:08x}"


def contradicted(measurement: Measurement, paths: Mapping[str, Path]) -> set[str]:
    """For a profile saved without checksums, return the names of files from a different run.

    The files of one run share a stem, so if one does not match, the others are rejected too.
    """
    present = {name: path for name, path in paths.items() if path.is_file()}
    foreign, proven = set(), set()
    pte, dump, pairs = map(present.get, ("pte", "etdump", "tensors"))
    if pte and measurement.program and pte.stat().st_size != measurement.program.bytes:
        foreign.add(_run_of(pte))
    if dump and _dump_fits(measurement, dump):
        proven.add(_run_of(dump))
    elif dump:
        foreign.add(_run_of(dump))
    if pairs and _run_of(pairs) not in proven and not _tensors_fit(measurement, pairs):
        foreign.add(_run_of(pairs))
    return {name for name, path in present.items() if _run_of(path) in foreign}


def _run_of(file: Path) -> Path:
    return file.with_name(file.name.removesuffix(".npz")).with_suffix("")


def _dump_fits(measurement: Measurement, dump: Path) -> bool:
    """Compare run times with the profile's. Two different runs never match to the tick."""
    trace = measurement.board or measurement.trace
    if trace is None:
        return True
    try:
        return set(etdump.read(dump, trace.tick).totals) <= set(trace.totals)
    except EtprofError:
        return False


def _tensors_fit(measurement: Measurement, file: Path) -> bool:
    """Compare with the saved errors, which may be larger: the file has only the first sample."""
    one_sample = all(output.metrics.get("samples") == 1 for output in measurement.outputs)
    for error in measurement.errors[-_LAYERS_TO_TRY:]:
        try:
            pair = tensors.read(file, error.call)
        except EtprofError:
            return False
        if pair is None:
            return False
        reference, actual = pair
        if reference.shape == actual.shape and np.isfinite(pair).all():
            largest = np.abs(actual.astype(float) - reference).max(initial=0)
            same = np.isclose(largest, error.max_abs_error, rtol=1e-3, atol=0)
            if not same and (one_sample or largest > error.max_abs_error):
                return False
    return True
