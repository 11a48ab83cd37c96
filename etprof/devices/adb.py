"""Connects to an Android device (Android 9 or later) through the user's own `adb`."""

from contextlib import AbstractContextManager

from etprof.devices import remote
from etprof.devices.remote.shell import Transport
from etprof.devices.session import Connection
from etprof.errors import EtprofError
from etprof.records.device import Device

_ADVICE = {
    "unauthorized": "unlock the device, and allow USB debugging from this computer",
    "more than one": 'name one as "adb://SERIAL", with a serial from `adb devices`',
    "": "attach the device and turn on USB debugging, until `adb devices` lists it",
}


def connect(device: Device) -> AbstractContextManager[Connection]:
    if not (device.runner or device.python):
        raise EtprofError(
            "Choosing the device",
            "Android has no Python, so it needs ExecuTorch's executor_runner",
            "pass runner= with its path, in etprof.Device",
        )
    serial = ["-s", device.place] if device.place else []
    # With a command, `adb shell` has no terminal: it passes bytes and the exit code unchanged.
    return remote.connect(device, Transport(["adb", *serial, "shell"], _ADVICE))
