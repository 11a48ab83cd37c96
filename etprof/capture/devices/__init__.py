"""Where a program runs. A new device is a module with `connect`, and an entry in `DEVICES`."""

from contextlib import AbstractContextManager
from importlib import import_module

from etprof.capture.devices.session import Connection
from etprof.errors import EtprofError
from etprof.records.device import Device

# The scheme of an address, and the module whose `connect(device)` reaches it.
DEVICES = {"": "etprof.capture.devices.local"}


def connect(device: Device | str | None) -> AbstractContextManager[Connection]:
    if not isinstance(device, Device):
        device = Device(device or "")
    if device.scheme not in DEVICES:
        cause = f"{device.address!r} is not the address of a device"
        raise EtprofError("Choosing the device", cause, "leave device= out to run on this machine")
    return import_module(DEVICES[device.scheme]).connect(device)
