"""A release's results and public interface as plain data, in the form that `released/` keeps."""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

import pandas as pd

import etprof
from etprof.cli import COMMANDS, main

FOLDER = Path(__file__).parent / "released"
KINDS = [
    "fp32",
    "int8",
    "tune",
    "comparison",
    "ethos-u",
    "dump",
    "optimize",
    "generation",
    "device",
]
_TABLES = [
    "layers",
    "kernels",
    "torch_ops",
    "outputs",
    "quantization",
    "memory",
    "sensitivity",
    "trials",
]
_ROLL_UPS = ["by_module", "by_op", "by_category"]
_GENERATION_TABLES = ["text", "tokens", "steps", "kinds"]


def tables_of(result):
    """Each table as a dict of columns. The sentences of findings are left out, and may improve."""
    if isinstance(result, etprof.Comparison):
        tables = {"table": _columns(result.table.reset_index()), "layers": _columns(result.layers)}
        return tables | _tables_of_parts({name: result[name] for name in result.succeeded})
    if isinstance(result, etprof.Generation):
        frames = {name: getattr(result, name) for name in _GENERATION_TABLES}
        phases = {"prefill": result.prefill, "decode": result.decode}
    else:
        frames = {name: getattr(result, name) for name in _TABLES}
        frames |= {name: getattr(result, name)() for name in _ROLL_UPS}
        phases = {}
    frames["summary"] = pd.DataFrame([result.summary])
    frames["findings"] = result.findings.drop(columns=["message", "fix"])
    return {name: _columns(frame) for name, frame in frames.items()} | _tables_of_parts(phases)


def _tables_of_parts(profiles):
    """With names such as "decode/layers"."""
    return {
        f"{part}/{name}": table
        for part, profile in profiles.items()
        for name, table in tables_of(profile).items()
    }


def _columns(frame):
    return json.loads(json.dumps(frame.to_dict("list"), default=str))


def interface():
    """The parameters of every public function and method, and the flags of every command."""
    profile = etprof.load(FOLDER / "version-1" / "int8.json")
    comparison = etprof.load(FOLDER / "version-1" / "comparison.json")
    generation = etprof.load(FOLDER / "version-1" / "generation.json")
    objects = {
        "etprof": etprof,
        "Profile": profile,
        "Profile.plot": profile.plot,
        "Comparison": comparison,
        "Comparison.plot": comparison.plot,
        "Generation": generation,
        "Generation.plot": generation.plot,
        "Recipe": etprof.Recipe(),
        "Artifacts": etprof.Artifacts(),
        "EtprofError": etprof.EtprofError("", ""),
        "check()": etprof.check(profile, profile, max_size_growth=0),
        "history()": etprof.history(FOLDER),
    }
    found = {}
    for owner, value in objects.items():
        for name in dir(value):
            if not name.startswith("_") and not hasattr(Exception, name):
                found[f"{owner}.{name}"] = _parameters(value, name)
    for command in COMMANDS:
        found[f"$ etprof {command}"] = _flags(command)
    return found


def _parameters(owner, name):
    """As in `runs=None`, with a star before those that can only be passed by name."""
    member = getattr(type(owner), name, None)
    if owner is not etprof and not (inspect.isfunction(member) or inspect.ismethod(member)):
        return []
    listed = []
    for parameter in inspect.signature(getattr(owner, name)).parameters.values():
        text = str(parameter.replace(annotation=parameter.empty))
        listed.append(f"*{text}" if parameter.kind == parameter.KEYWORD_ONLY else text)
    return listed


def _flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed.getvalue())))
