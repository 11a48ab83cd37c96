"""Find the fastest, smallest or leanest program within limits. Exits with 1 if none meets them."""

import argparse

import etprof
from etprof.cli import device, flags, functions, output, profile
from etprof.cli.advice import flag_of

_FROM_PROFILE = ("recipe", "backend", "threads", "runs", "class_scores")
_FLAGS: flags.Flags = {
    "minimize": (str, "time (the default), size or memory"),
    "min_sqnr_db": (float, "the lowest SQNR allowed (default: 80, unless accuracy has a limit)"),
    "time_limit_s": (float, "the seconds after which to end with the best so far, as Ctrl-C does"),
    **{name: profile.FLAGS[name] for name in _FROM_PROFILE},
    "method": (str, "which method of the module to use in place of forward"),
    "out": (str, "a folder to save the best .pte in, and the list of trials"),
}
_LIMITS = {"at_least": "a lower limit", "at_most": "an upper limit"}


def configure(parser: argparse.ArgumentParser) -> None:
    text = (
        "a .pt2; or package.module:function or file.py:function, which returns (model, args), "
        "(model, args, kwargs), or a dict of etprof.optimize's arguments, such as metrics"
    )
    parser.add_argument("model", metavar="MODEL", help=text)
    functions.add_flags(parser, "args", "calibration", "samples")
    add_limit_flags(parser, at_least="top1_agreement=0.99", at_most="et_ms=20")
    flags.add(parser, _FLAGS)
    profile.add_recipe_flags(parser)
    device.add_flags(parser)
    output.add_flag(parser)


def add_limit_flags(parser: argparse.ArgumentParser, **examples: str) -> None:
    for name, example in examples.items():
        parser.add_argument(
            flag_of(name),
            action="append",
            default=[],
            type=_limit,
            metavar="NAME=NUMBER",
            help=f"{_LIMITS[name]}, such as {example}; may be repeated",
        )


def read_limits(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return `at_least` and `at_most`, each only if its flag was given."""
    return {name: dict(getattr(arguments, name)) for name in _LIMITS if getattr(arguments, name)}


def _limit(text: str) -> tuple[str, float]:
    name, _, bound = text.rpartition("=")
    try:
        return name, float(bound if name else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER") from None


def run(arguments: argparse.Namespace) -> int:
    outputs = output.prepare(arguments, etprof.Profile)
    call = functions.load_model(arguments.model) | functions.keywords(arguments)
    call |= flags.given(arguments, _FLAGS)
    for name, limits in read_limits(arguments).items():
        call[name] = {**(call.get(name) or {}), **limits}
    if chosen := device.read(arguments):
        call["device"] = chosen
    if recipe := profile.read_recipe(arguments, call.get("recipe")):
        call["recipe"] = recipe
    best = etprof.optimize(**call)
    output.show(best, outputs)
    return 0 if best.summary["target_met"] else 1
