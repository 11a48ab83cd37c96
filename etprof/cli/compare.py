"""Compare recipes of a model, or one program at several thread counts or input sizes."""

import argparse

import etprof
from etprof.cli import device, flags, functions, output, profile

_FLAGS = {name: flag for name, flag in profile.FLAGS.items() if name not in ("recipe", "threads")}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as for `etprof profile`")
    text = "the recipes to compare (default: fp32 int8), or the one to vary threads or inputs on"
    parser.add_argument("--recipes", nargs="+", metavar="RECIPE", help=text)
    text = "several thread counts to compare, or one for every variant"
    parser.add_argument("--threads", nargs="+", type=int, metavar="COUNT", help=text)
    functions.add_flags(parser, "inputs", "reference", "args", "calibration", "samples")
    flags.add(parser, _FLAGS)
    text = "skip every error column, which is quicker"
    parser.add_argument("--no-errors", action="store_true", help=text)
    device.add_flags(parser)
    output.add_flag(parser, ".html, .md or .json (a saved comparison)")


def run(arguments: argparse.Namespace) -> int:
    outputs = output.prepare(arguments, etprof.Comparison)
    call = functions.load_model(arguments.model) | functions.keywords(arguments)
    if "recipe" in call:  # the model's function was written for `etprof profile`
        call["recipes"] = [call.pop("recipe")]
    call |= flags.given(arguments, (*_FLAGS, "recipes"))
    if counts := arguments.threads:
        call["threads"] = counts if len(counts) > 1 else counts[0]
    if chosen := device.read(arguments):
        call["device"] = chosen
    if arguments.no_errors:
        call["errors"] = False
    return output.show(etprof.compare(**call), outputs)
