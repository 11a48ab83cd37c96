"""Check that the installation works, or that a device can run and trace a program."""

import argparse

import etprof
from etprof.cli import device, output


def configure(parser: argparse.ArgumentParser) -> None:
    device.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    checks = etprof.doctor(device.read(arguments))
    for check in checks:
        output.say(f"{check.status:8}{check.name}: {check.detail}")
        if check.fix:
            output.say(f"{'':8}Try: {output.rewording.get()(check.fix)}")
    return 1 if any(check.status == "FAILED" for check in checks) else 0
