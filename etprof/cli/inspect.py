"""Read a dump, an ETRecord or a program, in any order, without running anything."""

import argparse
import contextlib
from typing import Any

import etprof
from etprof.cli import output
from etprof.errors import EtprofError
from etprof.formats import files


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="told apart by content")
    parser.add_argument(
        "--debug-buffer", metavar="FILE", help="the raw tensors written with the dump"
    )
    parser.add_argument(
        "--time-unit", default="ns", help="of the dump: ns (the default), us, ms, s or cycles"
    )
    parser.add_argument("--clock-hz", type=float, help="turns cycles into milliseconds")
    parser.add_argument("--method", help="of a program with several")
    output.add_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    outputs = output.writers(arguments.output)
    given: dict[str, Any] = {}
    for path in arguments.files:
        kind = files.kind_of(path).replace("bpte", "pte")
        if kind in given:
            raise files.refusal(
                path, f"it is {files.KINDS[kind]}, and so is {given[kind]}", "pass one of each kind"
            )
        given[kind] = path
    if given.keys() == {"saved"}:
        return output.show(etprof.load(given["saved"]), outputs)
    # A debug buffer is raw bytes, with nothing to know it by but the dump that points into it.
    buffer = arguments.debug_buffer
    if not buffer and given.keys() >= {"unknown", "etdump"}:
        from etprof.formats import etdump

        with contextlib.suppress(EtprofError):
            etdump.read_tensors(given["etdump"], given["unknown"])
            buffer = given.pop("unknown")
    for kind in sorted(given.keys() & {"unknown", "saved", "pt2"}):
        advice = "`etprof profile`" if kind == "pt2" else "pass a .pte, an ETDump or an ETRecord"
        raise files.refusal(given[kind], f"it is {files.KINDS[kind]}", advice)
    options = {
        "time_unit": arguments.time_unit,
        "clock_hz": arguments.clock_hz,
        "method": arguments.method,
    }
    return output.show(etprof.inspect(**given, debug_buffer=buffer, **options), outputs)
