"""What all devices behind a shell share. A program runs there in Python, or in a native runner."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from etprof.devices.remote.python import PythonConnection
from etprof.devices.remote.runner import RunnerConnection
from etprof.devices.remote.shell import Shell, Transport
from etprof.devices.session import Connection
from etprof.records.device import Device


@contextmanager
def connect(device: Device, transport: Transport) -> Iterator[Connection]:
    """The device is this call's alone until the block ends. Then nothing of etprof's is left."""
    with closing(Shell(device.address, transport)) as shell:
        shell.open()
        if device.runner:
            yield RunnerConnection(shell, device.runner)
        else:
            yield PythonConnection(shell, device.python or "python3")
