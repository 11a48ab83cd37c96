"""Connects to a Linux board or a Mac through the user's `ssh`, with its config and host keys."""

import re
import shlex
from contextlib import AbstractContextManager

from etprof.devices import remote
from etprof.devices.remote.shell import Transport
from etprof.devices.session import Connection
from etprof.errors import EtprofError
from etprof.records.device import Device

# ssh substitutes these names into commands from its config, so shell syntax is not allowed.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<host>\w[\w.+-]*)|\[(?P<ipv6>[\da-fA-F:.]+(?:%\w+)?)\])"
    r"(?::(?P<port>\d{1,5}))?"
)
_OPTIONS = (
    "BatchMode=yes",  # fail, rather than ask for a password or about a host's key
    "ConnectTimeout=8",
    "ServerAliveInterval=2",  # so a lost connection shows within 10 seconds
    "ServerAliveCountMax=4",
    # Override settings that the user's config may have for interactive logins.
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)


def connect(device: Device) -> AbstractContextManager[Connection]:
    parts = _ADDRESS.fullmatch(device.place)
    if not parts:
        cause = f"{device.address!r} is not an ssh address"
        raise EtprofError("Choosing the device", cause, '"ssh://user@host" or "ssh://host:port"')
    destination = parts["host"] or parts["ipv6"]
    if parts["user"]:
        destination = f"{parts['user']}@{destination}"
    target = ["-p", parts["port"], destination] if parts["port"] else [destination]

    by_hand = shlex.join(["ssh", *target])
    advice = {
        "Permission denied": f"add your key with `{shlex.join(['ssh-copy-id', *target])}`, and "
        "`ssh-add` it if it has a passphrase: etprof cannot answer a prompt",
        "Host key verification failed": f"run `{by_hand}` once, and check the host's key",
        "": f"check that the device is on and reachable, until `{by_hand} true` works",
    }
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return remote.connect(device, Transport(["ssh", *options, *target], advice))
