"""Render a saved profile or comparison."""

import argparse

import etprof
from etprof.cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("saved", metavar="PROFILE.json")
    output.add_flag(parser, ".html, .csv, .json (for Perfetto) or, for a comparison, .md")


def run(arguments: argparse.Namespace) -> int:
    outputs = output.writers(arguments.output)
    for path, method in outputs.items():
        # The input is already the saved profile, so here plain JSON can only mean the trace.
        if method == "save":
            outputs[path] = "to_chrome_trace"
    if "to_html" in outputs.values():
        from etprof.views import markup

        # Compile first, so that loading can reuse the memory that compiling frees.
        markup.compile_report()
    result = etprof.load(arguments.saved)
    output.check(outputs, type(result))
    return output.write(result, outputs) if outputs else output.show(result, {})
