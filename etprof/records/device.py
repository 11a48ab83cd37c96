"""Where a program is to run."""

import os
from dataclasses import dataclass

from etprof.errors import EtprofError

_ADVICE = 'an address such as "ssh://pi@board" or "adb://SERIAL", or an etprof.Device'


@dataclass(frozen=True)
class Device:
    """A device, and how programs are run on it. Pass it as `device=`.

    Args:
        address: "ssh://[user@]host[:port]", which goes through your own `ssh` and its
            configuration; or "adb://SERIAL", or "adb" for the one Android device that is attached.
            The empty address is this machine.
        python: The path of a Python on the device that has numpy and the executorch wheel. A
            relative path starts at the home folder there. The default is `python3`.
        runner: ExecuTorch's `executor_runner`, for a device with no Python. A file on this machine
            is copied over, and any other path is looked for on the device.

    Example:
        >>> pi = etprof.Device("ssh://pi@board", python="venv/bin/python")
        >>> phone = etprof.Device("adb", runner="build/executor_runner")
        >>> etprof.profile(model, x, device=pi)
    """

    address: str = ""
    python: str | os.PathLike[str] | None = None
    runner: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        choosing = "Choosing the device"
        if not isinstance(self.address, str):
            raise EtprofError(choosing, f"the device is a {type(self.address).__name__}", _ADVICE)
        for name, path in {"python": self.python, "runner": self.runner}.items():
            if path is not None and not (isinstance(path, str | os.PathLike) and os.fspath(path)):
                raise EtprofError(choosing, f"{name} is {path!r}", "the path of a program")
        if self.python and self.runner:
            raise EtprofError(choosing, "it has both a python and a runner", "leave one out")
        if (self.python or self.runner) and not self.address:
            raise EtprofError(choosing, "a python or a runner was given, but no device", _ADVICE)

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0]

    @property
    def place(self) -> str:
        """The address without its scheme."""
        return self.address.partition("://")[2].removesuffix("/")


def as_device(given: Device | str | None) -> Device:
    if isinstance(given, Device):
        return given
    return Device("" if given is None else given)
