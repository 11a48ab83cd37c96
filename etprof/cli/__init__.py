"""The command line. A command is one module with `configure(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from etprof import __version__
from etprof.cli import output
from etprof.cli.advice import Advice
from etprof.errors import EtprofError

COMMANDS = [
    "profile",
    "compare",
    "optimize",
    "generate",
    "inspect",
    "report",
    "check",
    "package",
    "doctor",
]
_DESCRIPTION = "Per-layer latency and error on ExecuTorch."


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    parser = argparse.ArgumentParser("etprof", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"etprof {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.configure(command)
    arguments = parser.parse_args(argv)
    reword = Advice(arguments.command, commands.choices).reword
    output.rewording.set(reword)
    try:
        return int(arguments.run(arguments))
    except EtprofError as error:
        print(reword(str(error)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
