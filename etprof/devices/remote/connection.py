"""The base class of shell connections, which reads the device's hardware details."""

from dataclasses import replace

from etprof.devices import hardware
from etprof.devices.remote.shell import Shell
from etprof.devices.session import Connection


class ShellConnection(Connection):
    def __init__(self, shell: Shell) -> None:
        self.shell, self.address = shell, shell.address
        identity = hardware.read_identity(shell.ask(hardware.IDENTITY))
        self.machine = replace(identity, address=shell.address)

    def usable_cores(self) -> int | None:
        # The affinity may include cores that are offline, so the smaller count holds.
        allowed = hardware.read_affinity(self.shell.ask(hardware.AFFINITY))
        return min(filter(None, (allowed, self.machine.cores)), default=None)

    def read_conditions(self) -> hardware.Conditions:
        return hardware.read_conditions(self.shell.ask(hardware.CONDITIONS))

    def is_foreign(self, architecture: str) -> bool:
        """Whether code for `architecture` can run on the device only under an emulator."""
        return _family(architecture) != _family(self.machine.system.rpartition(" ")[2])


def _family(architecture: str) -> str:
    """Group 32-bit and 64-bit architectures, since a processor runs both without an emulator."""
    if architecture.startswith(("arm", "aarch64")):
        return "arm"
    return "x86" if "86" in architecture else architecture
