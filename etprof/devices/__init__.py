"""The devices that a program can run on: this machine, or one reached over ssh or adb.

To add a kind of device, write a module with a `connect` function and list it in `DEVICES`.
"""

from contextlib import AbstractContextManager
from importlib import import_module

from etprof.devices.session import Connection
from etprof.errors import EtprofError
from etprof.records.device import Device, as_device

# Maps an address's scheme to the module that connects to such devices.
DEVICES = {
    "": "etprof.devices.local",
    "ssh": "etprof.devices.ssh",
    "adb": "etprof.devices.adb",
}


def connect(given: Device | str | None) -> AbstractContextManager[Connection]:
    device = as_device(given)
    if device.scheme not in DEVICES or device.address.startswith("://"):
        cause = f"{device.address!r} is not the address of a device"
        advice = '"ssh://user@host", "ssh://host:port", "adb" or "adb://SERIAL"'
        raise EtprofError("Choosing the device", cause, advice)
    return import_module(DEVICES[device.scheme]).connect(device)
