"""Renders a package's README.md from its contract, so that the two cannot disagree."""

from collections.abc import Iterable, Sequence
from typing import Any

from etprof.analysis.words import count
from etprof.formats.package import BUNDLE, CONTRACT
from etprof.records.measurement import DEVICE, ESTIMATE
from etprof.views.markdown import code, escaped
from etprof.views.wording import label, show

Json = dict[str, Any]

_MOST_LISTED = 6
# Where the label that the other views use would be unclear in this table.
_LABELS = {
    "sqnr_db": "Output SQNR",
    "et_ms": "Time of one call",
    "et_cycles": "Cycles of one call",
    "kl": "KL from float",
}
_STATE = (
    "It lasts from call to call. To reset it, load the program again, into zeroed planned memory: "
    "state that starts at zero may have no stored value."
)
_SHARING = (
    "**The methods share the state that has the same name.** In C++, create the `Module` with "
    "`share_memory_arenas=true`, and load every method before you call one."
)
_GENERATING = (
    "To generate text, pass the prompt's tokens at position 0, and then each new token at its own "
    "position. The tokenizer is not in this package."
)


def render(contract: Json) -> str:
    versions = [
        f"{name} {version}" for name, version in contract["profiled_with"].items() if version
    ]
    blocks = [f"# {code(contract['title'])}", f"The program is `{contract['program']}`."]
    if contract["weights"]:
        blocks[-1] += f" Load it with its weights, `{contract['weights']}`."
    if contract["recipe"]:
        blocks[-1] += f" Its recipe is {code(contract['recipe'])}."
    if versions:
        blocks[-1] += f" It was profiled with {escaped(', '.join(versions))}."
    blocks[-1] += f" `{CONTRACT}` has this page's facts in full, for scripts."
    for method in contract["methods"]:
        blocks += _method(method)
    if _share_state(contract["methods"]):
        blocks.append(_SHARING)
    if "first_token_ms" in contract["measured"]["figures"] and len(contract["methods"]) == 1:
        blocks.append(_GENERATING)
    if constants := contract["constants"]:
        rows = [[code(name), code(", ".join(map(str, each)))] for name, each in constants.items()]
        blocks.append(_table(["Constant method", "Returns"], rows))
    blocks += [*_libraries(contract), *_measured(contract["measured"])]
    blocks += [*_test(contract["test"]), *_export(contract["export"])]
    if left_out := contract["left_out"]:
        reasons = [f"- `{name}`: {escaped(reason)}" for name, reason in left_out.items()]
        blocks += ["## Left out", "\n".join(reasons)]
    return "\n\n".join(blocks) + "\n"


def _share_state(methods: Sequence[Json]) -> bool:
    names = [port["name"] for method in methods for port in method["state"] if port["name"]]
    return len(set(names)) < len(names)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A `|` ends a cell even inside code, unless it is escaped."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    lines = [headings, ["---"] * len(headings), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _method(method: Json) -> list[str]:
    blocks = [f"## Call {code(method['name'])}"]
    for kind, ports in (("Input", method["inputs"]), ("Output", method["outputs"])):
        rows = [[str(port["position"]), _name(port), _type(port)] for port in ports]
        blocks.append(_table([kind, "Name", "Type"], rows) if rows else f"{kind}s: none.")
    blocks += [f"**{escaped(sentence)}**" for sentence in method["warnings"]]
    if any(port.get("dynamic_axes") for port in method["inputs"]):
        blocks.append(
            "A letter is one size throughout a call. The runtime checks only upper bounds."
        )
    if any(port["type"] != "tensor" for port in method["inputs"]):
        blocks.append(
            "Inputs that are not tensors were fixed at export. Pass exactly these values."
        )
    if state := method["state"]:
        names = [code(f"{port['name'] or ''} {port['summary']}".strip()) for port in state]
        blocks.append(f"The method has state: {_some(names)}. {_STATE}")
    else:
        blocks.append("The method has no state.")
    return blocks


def _name(port: Json) -> str:
    name = code(port["name"]) if port["name"] else "not recorded"
    return f"the updated {name}" if "updates_input" in port else name


def _type(port: Json) -> str:
    text = code(port["summary"])
    return f"{text} (NHWC in memory)" if port.get("layout") == "channels_last" else text


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _libraries(contract: Json) -> list[str]:
    rows = []
    for library in contract["libraries"]:
        source, wheel = library["source_target"], library["wheel_target"]
        needed_for = _some(list(map(code, library["provides"]))) or "every program"
        if source:
            rows.append([code(source), code(wheel) if wheel else "none", needed_for])
        else:
            rows.append(["unknown: the library that registers these", "unknown", needed_for])
    blocks = [
        "## Link",
        _table(["CMake target in ExecuTorch's source", "In its wheel", "Needed for"], rows),
        "Backends and kernels register themselves as they load, so stop the linker from dropping "
        "them: `--whole-archive` or `-force_load` if static, and `--no-as-needed` if shared.",
    ]
    if contract["operators"]:
        blocks[-1] += f" `{contract['operators']}` lists the operators for a selective build."
    return blocks


def _measured(measured: Json) -> list[str]:
    machine, figures = measured["machine"], measured["figures"]
    rows = [[_LABELS.get(key) or label(key), _show(key, value)] for key, value in figures.items()]
    for name, errors in measured["outputs"].items():
        if "max_abs_error" in errors:
            largest = _show("max_abs_error", errors["max_abs_error"])
            samples = count(int(errors.get("samples", 1)), "sample")
            rows.append([f"Largest error of {code(name)}", f"{largest}, on {samples}"])
    blocks = ["## Measured", _table(["Figure", "Value"], rows)]
    if figures.keys() & {"et_ms", "et_cycles", "first_token_ms"}:
        blocks.append(_describe_machine(machine))
        if shapes := measured["input_shapes"]:
            blocks[-1] += f" The inputs' shapes were {code(', '.join(map(str, shapes)))}."
    return blocks


def _show(key: str, value: float | str) -> str:
    return show(key, float(value) if isinstance(value, str) else value)


def _describe_machine(machine: Json) -> str:
    if machine["origin"] == ESTIMATE:
        return "Times are a compiler's estimates, and not measurements."
    if machine["origin"] == DEVICE:
        return "Times are from a device's ETDump, with tracing on."
    processor = code(machine["processor"] or "an unknown processor")
    if machine["emulated"]:
        return f"Times are from an emulated {processor}, and say nothing of real hardware."
    threads = f" with {count(machine['threads'], 'thread')}" if machine["threads"] else ""
    return f"Times were measured on {processor}{threads}. Another processor will differ."


def _test(test: Json | None) -> list[str]:
    if not test:
        return []
    cases = count(test["cases"], "test case")
    sentences = [f"`{BUNDLE}` is the program with {cases}, for ExecuTorch's BundledIO."]
    if test["expected_from"] == "pytorch":
        sentences.append("The expected floats are the PyTorch model's outputs.")
    else:
        sentences.append("The expected outputs are the program's own, on one machine.")
    if test["atol"] is None:
        sentences.append(
            "The machine that made this package cannot run the program, so no tolerance is known "
            "to pass."
        )
    else:
        sentences.append(
            f"ExecuTorch's own check passed at `rtol={test['rtol']:g}` and "
            f"`atol={test['atol']:g}`, on the machine that made this package."
        )
        if test["atol"] > test["largest_expected"] / 2:
            sentences.append("That is over half the largest output, so a pass shows little.")
    if test["in_order"]:
        sentences.append("The cases share state, so run them once, in order, after loading.")
    warning = f"**`{BUNDLE}` holds real example inputs.** Share it only if you may share those."
    return ["## Test", " ".join(sentences), warning]


def _export(export: Json | None) -> list[str]:
    if not export:
        return []
    graphs = ", ".join(f"`{name}`" for name in export["graphs"])
    return [
        "## Build it again",
        f"`python {export['file']} rebuilt.pte` lowers {graphs} with torch and executorch alone. "
        "It was run when this package was made, and compared with the program: "
        f"{export['checked']}.",
    ]
