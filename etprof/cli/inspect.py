"""Read an ETDump, an ETRecord or a .pte, given in any order."""

import argparse
import contextlib
from typing import Any

import etprof
from etprof.cli import device, functions, output
from etprof.errors import EtprofError
from etprof.formats import files


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="each file's type is detected from its content"
    )
    parser.add_argument(
        "--debug-buffer", metavar="FILE", help="the raw tensors written with the dump"
    )
    parser.add_argument(
        "--time-unit", default="ns", help="the dump's unit: ns (the default), us, ms, s or cycles"
    )
    parser.add_argument(
        "--clock-hz", type=float, help="the clock frequency, to convert cycles to ms"
    )
    parser.add_argument("--method", help="which method to read, if the program has several")
    parser.add_argument(
        "--dump-runs",
        type=_runs,
        help="which runs of the dump to use, counted from 0: '3', '0,2,4' or '4:'",
    )
    functions.add_flags(parser, "reference", "args", "samples")
    device.add_flags(parser)
    output.add_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    outputs = output.writers(arguments.output)
    given = _by_kind(arguments.files)
    if given.keys() == {"saved"}:
        result = etprof.load(given["saved"])
        output.check(outputs, type(result))
        return output.show(result, outputs)
    output.check(outputs, etprof.Profile)
    buffer = arguments.debug_buffer or _take_debug_buffer(given)
    for kind in ("pt2", "saved", "unknown"):
        if kind in given:
            advice = (
                "`etprof profile`" if kind == "pt2" else "pass a .pte, an ETDump or an ETRecord"
            )
            raise files.refusal(given[kind], f"it is {files.KINDS[kind]}", advice)
    profile = etprof.inspect(
        **given,
        device=device.read(arguments),
        **functions.keywords(arguments),
        debug_buffer=buffer,
        time_unit=arguments.time_unit,
        clock_hz=arguments.clock_hz,
        method=arguments.method,
        dump_runs=arguments.dump_runs,
    )
    return output.show(profile, outputs)


def _runs(text: str) -> slice | list[int]:
    try:
        if ":" in text:
            return slice(*(int(part) if part else None for part in text.split(":", 2)))
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 3, 0,2,4 or 4:") from None


def _by_kind(paths: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for path in paths:
        kind = files.kind_of(path).replace("bpte", "pte")
        if kind in given:
            cause = f"it is {files.KINDS[kind]}, and so is {given[kind]}"
            raise files.refusal(path, cause, "pass one of each kind")
        given[kind] = path
    return given


def _take_debug_buffer(given: dict[str, Any]) -> str | None:
    """If the unrecognised file is the dump's debug buffer, remove it from `given` and return it.

    A debug buffer has no header, so the only test is whether the dump's tensors can be read from
    it.
    """
    from etprof.formats import etdump

    if "unknown" in given and "etdump" in given:
        with contextlib.suppress(EtprofError):
            etdump.read_tensors(given["etdump"], given["unknown"])
            return given.pop("unknown")
    return None
