"""Measures the peak resident memory (RSS) of a process on a device, with `time -v`."""

import io
import re

from etprof.devices.remote.shell import Shell

TIME_COMMAND = "env time -v"  # `env` bypasses the shell's built-in `time`, which has no -v

# The first form is from GNU and BusyBox. The second is from toybox, which Android uses.
_PEAK = re.compile(r"(?:Maximum resident set size \(kbytes\)|Max RSS \(KiB\)): *(\d+)")
_PAGE_SIZE = re.compile(r"Page size \(bytes\): *(\d+)")
_KIB = 1024
_TRIAL_BYTES = 8 * 2**20


def read_peak(log: str) -> int | None:
    """Return the peak RSS that `log` reports, in the unit that `find_unit` gives."""
    found = _PEAK.search(log)
    return int(found[1]) if found else None


def find_unit(shell: Shell) -> float | None:
    """Return the bytes per unit of `time -v`'s peak RSS, or None if the device cannot measure it.

    The unit should be KiB. But BusyBox up to 1.36 mistakes the kernel's KiB for pages, and so
    prints at least four times too much. Later releases print the same lines with the right value.
    To tell them apart, this measures a command whose memory use is known.
    """
    trial = f"{TIME_COMMAND} dd if=/dev/zero of=/dev/null bs={_TRIAL_BYTES} count=1"
    outcome = shell.run(trial, io.BytesIO())
    peak, page_size = read_peak(outcome.log), _PAGE_SIZE.search(outcome.log)
    if peak is None or outcome.failure:
        return None
    if page_size and peak * _KIB >= 4 * _TRIAL_BYTES:
        return _KIB * _KIB / int(page_size[1])
    return _KIB
