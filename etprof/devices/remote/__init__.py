"""Code shared by the devices that are reached through a shell (ssh and adb).

A program runs there either in the device's Python or in a native `executor_runner`.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from etprof.devices.remote.python import PythonConnection
from etprof.devices.remote.runner import RunnerConnection
from etprof.devices.remote.shell import Shell, Transport
from etprof.devices.session import Connection
from etprof.records.device import Device


@contextmanager
def connect(device: Device, transport: Transport) -> Iterator[Connection]:
    """Lock the device until the block ends, and then remove all of etprof's files from it."""
    with closing(Shell(device.address, transport)) as shell:
        shell.open()
        if device.runner:
            yield RunnerConnection(shell, device.runner)
        else:
            yield PythonConnection(shell, device.python or "python3")
