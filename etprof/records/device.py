"""Where a program is to run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """A device's address, such as "ssh://pi@board". The empty address is this machine."""

    address: str = ""

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0]
