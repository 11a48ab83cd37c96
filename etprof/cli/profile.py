"""Profile a .pt2, .pte or .bpte, or the model that package.module:function returns."""

import argparse
import ast
from typing import Any

import etprof
from etprof.cli import device, flags, functions, output
from etprof.cli.advice import flag_of

FLAGS: flags.Flags = {
    "recipe": (str, "fp32, fp16, int8, int8-per-tensor, int8-dynamic, 8da4w or 16a8w"),
    "backend": (str, "xnnpack, portable, vulkan, coreml, cortex-m or an NPU such as ethos-u55-128"),
    "threads": (int, "the number of threads for PyTorch and the runtime (default: 1)"),
    "runs": (int, "how many runs to time (default: as many as the medians need, up to 50)"),
    "etrecord": (str, "the ETRecord of a .pte, which gives its layer names"),
    "ptd": (str, "the weights file of a .pte that stores its weights separately"),
    "method": (str, "which method of the module or the program to run (default: forward)"),
    "class_scores": (str, "the output that contains class scores, for top-1 metrics"),
    "clock_hz": (float, "the NPU's clock frequency"),
    "sram_budget": (int, "how many bytes of SRAM the NPU may use"),
    "out": (str, "a folder to save the .pte, ETRecord and ETDump in"),
}
_LISTS = {  # the fields of `Recipe` that are lists
    "keep_float": "a module or a layer that stays in float32",
    "dynamic": "a module or a layer that takes dynamic int8",
    "keep_portable": "a module or a layer that stays outside the delegate",
    "rewrites": "a graph rewrite that preserves the outputs, such as plain-attention",
    "corrections": "a change to the weights that loses less accuracy: equalize, rotate or gptq",
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = (
        "a file; or package.module:function or file.py:function, "
        "which returns (model, args) or (model, args, kwargs)"
    )
    parser.add_argument("model", metavar="MODEL", help=text)
    functions.add_flags(parser, "reference", "args", "calibration", "samples")
    flags.add(parser, FLAGS)
    add_recipe_flags(parser)
    text = "skip every error column, which is quicker"
    parser.add_argument("--no-errors", action="store_true", help=text)
    device.add_flags(parser)
    output.add_flag(parser)


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    for name, text in _LISTS.items():
        text += "; may be repeated"
        parser.add_argument(flag_of(name), action="append", default=[], metavar="NAME", help=text)
    text = "the format of a module, layer or pattern, such as lm_head=int8-dynamic; may be repeated"
    parser.add_argument(
        "--formats", action="append", default=[], type=_pair, metavar="NAME=FORMAT", help=text
    )
    text = "a recipe or backend option, such as channels_last=True; may be repeated"
    parser.add_argument(
        "--option", action="append", default=[], type=_option, metavar="NAME=VALUE", help=text
    )


def read_recipe(arguments: argparse.Namespace, given: Any) -> Any:
    """Return the recipe `given`, extended by the flags that `add_recipe_flags` defines."""
    lists = {name: getattr(arguments, name) for name in _LISTS}
    if not (any(lists.values()) or arguments.option or arguments.formats):
        return given
    recipe = given if isinstance(given, etprof.Recipe) else etprof.Recipe(given)
    return recipe.adding(options=dict(arguments.option), formats=dict(arguments.formats), **lists)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _option(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is read as a Python literal if possible, and else as text."""
    name, value = _pair(text)
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def run(arguments: argparse.Namespace) -> int:
    outputs = output.prepare(arguments, etprof.Profile)
    call = functions.load_model(arguments.model) | functions.keywords(arguments)
    call |= flags.given(arguments, FLAGS)
    if chosen := device.read(arguments):
        call["device"] = chosen
    if arguments.no_errors:
        call["errors"] = False
    if recipe := read_recipe(arguments, call.get("recipe")):
        call["recipe"] = recipe
    return output.show(etprof.profile(**call), outputs)
