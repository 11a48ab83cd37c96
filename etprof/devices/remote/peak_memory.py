"""The peak resident size of a process on a device, as `time -v` reports it."""

import io
import re

from etprof.devices.remote.shell import Shell

TIME_COMMAND = "env time -v"  # `env` passes over a shell's own `time`, which has no -v

# What GNU's and BusyBox's print, then toybox's, which is Android's.
_PEAK = re.compile(r"(?:Maximum resident set size \(kbytes\)|Max RSS \(KiB\)): *(\d+)")
_PAGE_SIZE = re.compile(r"Page size \(bytes\): *(\d+)")
_KIB = 1024
_TRIAL_BYTES = 8 * 2**20


def read_peak(log: str) -> int | None:
    """The figure in `log`, in the unit that `find_unit` gives."""
    found = _PEAK.search(log)
    return int(found[1]) if found else None


def find_unit(shell: Shell) -> float | None:
    """How many bytes one unit of that figure is, or None if the device cannot measure it.

    It should be a KiB. But BusyBox up to 1.36 takes the kernel's KiB for pages, and so prints at
    least four times too much. Later releases print the same lines with the right figure. So this
    measures a command whose size is known.
    """
    trial = f"{TIME_COMMAND} dd if=/dev/zero of=/dev/null bs={_TRIAL_BYTES} count=1"
    outcome = shell.run(trial, io.BytesIO())
    peak, page_size = read_peak(outcome.log), _PAGE_SIZE.search(outcome.log)
    if peak is None or outcome.failure:
        return None
    if page_size and peak * _KIB >= 4 * _TRIAL_BYTES:
        return _KIB * _KIB / int(page_size[1])
    return _KIB
