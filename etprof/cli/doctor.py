"""Check that torch and executorch fit, that the tracer records, and which backends run."""

import argparse

import etprof
from etprof.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    checks = etprof.doctor()
    for check in checks:
        output.say(f"{check.status:8}{check.name}: {check.detail}")
        if check.fix:
            output.say(f"{'':8}Try: {check.fix}")
    return 1 if any(check.status == "FAILED" for check in checks) else 0
