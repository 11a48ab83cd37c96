"""Fail if a saved profile is worse than a baseline."""

from argparse import ArgumentParser, Namespace

import etprof
from etprof.cli import output

_LIMITS = {
    "slowdown": "the slowdown, beyond timing noise (for a language model, in each phase)",
    "sqnr_drop": "the drop in any output's SQNR",
    "size_growth": "the growth of the .pte",
    "memory_growth": "the growth of the planned arena",
    "cycles_growth": "the growth in cycles, from an Ethos-U estimate or a dump",
    "sram_growth": "the growth in peak SRAM, from an Ethos-U estimate",
    "rss_growth": "the growth in measured peak memory (RSS)",
    "kl_rise": "the rise in a language model's KL divergence from float",
}
_UNITS = {"sqnr_drop": "DB", "kl_rise": "NATS"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("new", metavar="NEW.json", help="the saved profile to check")
    parser.add_argument(
        "--baseline", metavar="OLD.json", required=True, help="the saved profile to compare it with"
    )
    for name, figure in _LIMITS.items():
        unit = _UNITS.get(name, "PERCENT")
        flag = f"--max-{name.replace('_', '-')}"
        parser.add_argument(flag, type=float, metavar=unit, help=f"limit on {figure}")


def run(arguments: Namespace) -> int:
    limits = {f"max_{name}": getattr(arguments, f"max_{name}") for name in _LIMITS}
    if all(limit is None for limit in limits.values()):
        advice = "--max-slowdown 10, or see --help"
        raise etprof.EtprofError("Reading the arguments", "no limit was given", advice)
    verdict = etprof.check(arguments.new, arguments.baseline, **limits)
    output.show(verdict, {})
    if verdict.undecided:
        return 2
    return 0 if verdict else 1
