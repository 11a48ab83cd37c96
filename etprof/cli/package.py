"""Write the folder that an app team needs: the program, how to call it, and what to link."""

import argparse
import json

import etprof
from etprof.cli import output
from etprof.errors import EtprofError
from etprof.formats import files
from etprof.formats.package import CONTRACT, STAGE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="PROFILE.json|MODEL.pte", help="a saved result, or a program alone"
    )
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--variant", metavar="NAME", help="which one of a saved comparison")


def run(arguments: argparse.Namespace) -> int:
    from etprof.views.wording import printable  # it loads NumPy, which `--help` does not need

    folder = _open(arguments.source, arguments.variant).package(arguments.folder)
    contract = json.loads((folder / CONTRACT).read_bytes())
    output.say(printable(f"Wrote {', '.join([CONTRACT, *contract['sha256']])} to {folder}"))
    for name, reason in contract["left_out"].items():
        output.say(printable(f"Left out {name}: {reason}"))
    if contract["test"]:
        output.say(
            f"{contract['test']['file']} holds your example inputs. Check that you may share them."
        )
    return 0


def _open(source: str, variant: str | None) -> "etprof.Profile | etprof.Generation":
    result = etprof.inspect(pte=source) if files.kind_of(source) == "pte" else etprof.load(source)
    if isinstance(result, etprof.Comparison):
        if variant is None:
            advice = f"--variant with one of {', '.join(result.succeeded)}"
            raise EtprofError(STAGE, "the file holds a comparison of several programs", advice)
        result = result[variant]
    elif variant is not None:
        raise EtprofError(STAGE, "the file holds only one program", "leave --variant out")
    if isinstance(result, etprof.Pipeline):
        advice = "save the profile of one part, run[part], and package that"
        raise EtprofError(STAGE, "the file holds a pipeline of several programs", advice)
    return result
