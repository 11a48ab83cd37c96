"""The flags that name a device."""

from argparse import ArgumentParser, Namespace

from etprof.records.device import Device


def add_flags(parser: ArgumentParser) -> None:
    text = "where to run: ssh://[user@]host[:port], adb or adb://SERIAL (default: this machine)"
    parser.add_argument("--device", metavar="ADDRESS", help=text)
    text = "the device's Python, which needs the executorch wheel (default: python3)"
    parser.add_argument("--python", metavar="PATH", help=text)
    text = "the executor_runner binary to use, here or on a device that has no Python"
    parser.add_argument("--runner", metavar="PATH", help=text)


def read(arguments: Namespace) -> Device | None:
    if not (arguments.device or arguments.python or arguments.runner):
        return None
    return Device(arguments.device or "", arguments.python, arguments.runner)
