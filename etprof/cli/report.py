"""Render a saved profile or comparison."""

import argparse
from pathlib import Path

import etprof
from etprof.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("saved", metavar="PROFILE.json")
    output.add_flag(parser, json="for Perfetto")


def run(arguments: argparse.Namespace) -> int:
    # The input is already the saved profile, so here plain JSON can only mean the trace.
    outputs = [
        (path, "to_chrome_trace" if how == "save" else how)
        for path, how in output.writers(arguments.output)
    ]
    result = etprof.load(Path(arguments.saved))
    return output.write(result, outputs) if outputs else output.show(result, [])
