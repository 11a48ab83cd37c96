"""A real sshd on a loopback port: a child of this process, with its own keys and settings."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil

SSHD = "/usr/sbin/sshd"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Loopback:
    """`bin` holds an `ssh` that reads this server's client configuration in place of the user's.

    It knows the hosts `board`; `wrong-key`, whose key is refused; `stranger`, whose own key is not
    known; and `switched-off`. The board's TMPDIR is `tmp`.
    """

    def __init__(self, folder: Path):
        self.folder, self.port = folder, free_port()
        self.bin, self.tmp = folder / "bin", folder / "the board's tmp"
        self.bin.mkdir()
        self.tmp.mkdir()
        for key in ("host", "user", "other"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "known_hosts").write_text(f"board {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\n"
            f'SetEnv "TMPDIR={self.tmp}" HOME={folder}\n'
        )
        (folder / "ssh_config").write_text(
            f"Host wrong-key\nIdentityFile {folder}/other\n"
            f"Host * !wrong-key\nIdentityFile {folder}/user\n"
            "Host stranger\nHostKeyAlias stranger\n"
            f"Host switched-off\nPort {free_port()}\n"
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\nUser {getpass.getuser()}\n"
            f"HostKeyAlias board\nUserKnownHostsFile {folder}/known_hosts\nIdentitiesOnly yes\n"
        )
        # Login scripts often print something.
        (folder / ".bashrc").write_text("echo Welcome to the board\n")
        client = self.bin / "ssh"
        client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        client.chmod(0o755)

    @contextlib.contextmanager
    def serving(self):
        if os.geteuid() == 0:  # as root, sshd needs this empty folder to confine itself in
            Path("/run/sshd").mkdir(exist_ok=True)
        with (self.folder / "log").open("w") as log:
            self.server = psutil.Popen(
                [SSHD, "-D", "-e", "-f", self.folder / "sshd_config"], stderr=log
            )
        try:
            wait_until(lambda: "listening" in (self.folder / "log").read_text())
            yield self
        finally:
            for process in [*self.server.children(recursive=True), self.server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.server.wait()

    def connections(self):
        """The server's processes for the open connections."""
        return [each for each in self.server.children(recursive=True) if _is_named(each, "sshd")]

    def processes(self):
        """Whatever runs on the board, even if it has lost its parent."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR", "").startswith(str(self.tmp)):
                    found.append(process)
        return found

    def leftovers(self):
        locks = [lock for lock in [Path("/tmp/etprof.lock")] if lock.exists()]
        return [*self.tmp.iterdir(), *locks, *self.processes()]


def _is_named(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name().startswith(name)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result
