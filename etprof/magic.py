"""The `%etprof model(x)` line magic, which `%load_ext etprof` registers."""

import ast
import inspect
import re
from typing import TYPE_CHECKING, Any

from IPython.core.magic import needs_local_scope, no_var_expand

from etprof import interrupts
from etprof.errors import EtprofError, stage

if TYPE_CHECKING:
    from etprof.results.profile import Profile

_STAGE = "Reading the %etprof line"
_USAGE = "one call, after any flags: %etprof --recipe int8 model(x, mask=m)"
# The values of these flags are not evaluated, so a variable named `int8` does not affect them.
_WORDS = ("recipe", "backend", "out", "device")
_EXPRESSIONS = (
    "calibration",
    "samples",
    "threads",
    "runs",
    "dynamic_shapes",
    "clock_hz",
    "sram_budget",
    "errors",
)
_FLAG = re.compile(r"""\s*--([\w-]+)(?:=|\s+)(\{.*?\}(?=\s)|"[^"]*"|'[^']*'|\S+)""")


def load_ipython_extension(shell: Any) -> None:
    @no_var_expand
    @needs_local_scope
    def etprof(line: str, local_ns: dict[str, Any] | None = None) -> "Profile | None":
        """Profile one call of a model on ExecuTorch.

            %etprof [--recipe int8] [--threads 2] model(x, mask=m)

        --recipe, --backend, --device and --out take a word, or a Python expression in braces.
        --calibration, --samples, --threads, --runs, --dynamic-shapes, --clock-hz, --sram-budget and
        --errors take a Python expression, in braces if it has spaces.
        `result = %etprof model(x)` keeps the profile. `etprof.profile?` says what each flag means.
        """
        if line.split()[:1] in (["--help"], ["-h"]):
            print(inspect.getdoc(etprof))
            return None
        with interrupts.deferred():
            model, args, kwargs, options = parse(line, shell.user_ns | dict(local_ns or {}))
            # Imported here, so that a typo is reported without waiting for the import.
            from etprof.workflows.profile import profile

            return profile(model, args, kwargs, **options)

    shell.register_magic_function(etprof, "line")


def parse(
    line: str, namespace: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """Return the model, its args and kwargs, and the options for `profile`.

    The model is not run.
    """
    options = {}
    with stage(_STAGE, _USAGE):
        while flag := _FLAG.match(line):
            name = flag[1].replace("-", "_")
            if name not in _WORDS + _EXPRESSIONS:
                flags = ", ".join(f"--{each}" for each in _WORDS + _EXPRESSIONS).replace("_", "-")
                raise EtprofError(_STAGE, f"there is no flag --{flag[1]}", f"one of {flags}")
            options[name] = _value(name, flag[2], namespace)
            line = line[flag.end() :]
        call = ast.parse(line.strip() or "None", mode="eval").body
        if not isinstance(call, ast.Call):
            raise EtprofError(_STAGE, f"{line.strip()!r} is not a call", _USAGE)
        model = eval(ast.unparse(call.func), namespace)
        # Evaluate the arguments by replacing the model with a function that returns them.
        call.func = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
        args, kwargs = eval(ast.unparse(call), namespace)
    if inspect.ismethod(model):
        if model.__name__ != "forward":
            options["method"] = model.__name__
        model = model.__self__
    return model, args, kwargs, options


def _value(name: str, text: str, namespace: dict[str, Any]) -> Any:
    if text.startswith("{"):
        return eval(text[1:].removesuffix("}"), namespace)
    return text.strip("'\"") if name in _WORDS else eval(text, namespace)
