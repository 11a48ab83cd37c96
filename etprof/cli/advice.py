"""Rewords advice for the command line: where the library names an argument, this names a flag."""

import ast
import contextlib
import re
import shlex
from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any

# `inspect` takes these as plain files, with no flag.
_FILES = {"etdump": "the dump", "etrecord": "the ETRecord", "pte": "the .pte", "ptd": "the .ptd"}
_PHRASES = {
    ", as in profile(model, (x,))": ", or return (model, args) from the model's function",
    "; a PT2E Quantizer; or an etprof.Recipe": "",
    ", in etprof.Device": "",
    ", or an etprof.Device": "",
    "pass reference= with a .pte": "pass --reference to `etprof generate` with a .pte",
    " in the recipe.": ".",
    " in its recipe.": ".",
    " in `findings`.": " in the report, which -o report.html writes.",
}
# A function of etprof, or an argument: alone as in "Pass runs=.", or with a literal after it.
# A number is a literal only after "use", since a variant's name may hold "sram_budget=20000".
_PYTHON = re.compile(
    r"(?<![\w./=(-])(?:etprof\.(?P<function>profile|inspect|check|tune|compare|Recipe)(?![\w/-])"
    r"|(?P<argument>[a-z][a-z_]*)=(?=[\s,.;:){\['\"]|$|etprof\.Recipe\())"
    r"|(?<=\b[Uu]se\s)(?P<counted>[a-z_]+)=(?P<number>\d+)"
    r"|(?<=failed: )(?P<refused>[a-z_]+)(?= is )"
)
_NAMED_FILE = re.compile(rf"\b({'|'.join(_FILES)})=,\s+(the [^,]+),")


class Advice:
    """For one command. Advice on a saved profile may name the flags of the command that made it."""

    def __init__(self, command: str, parsers: Mapping[str, ArgumentParser]) -> None:
        self._command = command
        self._flags = {
            name: re.findall(r"--[a-z-]+", parser.format_help()) for name, parser in parsers.items()
        }

    def reword(self, text: str) -> str:
        for python, shell in _PHRASES.items():
            text = text.replace(python, shell)
        text = _NAMED_FILE.sub(self._named_file, text)
        done = ""
        while match := _PYTHON.search(text):
            words, end = self._function(match) if match["function"] else self._argument(match)
            done, text = done + text[: match.start()] + words, text[end:]
        return done + text

    def _named_file(self, match: re.Match[str]) -> str:
        """Without a flag, "Pass pte=, the program, to" is just "Pass the program to"."""
        return match[0] if flag_of(match[1]) in self._flags[self._command] else match[2]

    def _function(self, match: re.Match[str]) -> tuple[str, int]:
        """The words for the function or the call at `match`, and where that ends."""
        function, call, end = match["function"], None, match.end()
        if match.string.startswith("(", end):
            call, end = _parse(match.string, match.start())
        builds = function in ("Recipe", "profile") and isinstance(call, ast.Call)
        if builds and (flags := self._with_command(_words("recipe", call))):
            return flags, end
        end = max(end, match.end())
        if function in self._flags:
            return f"`etprof {function}`", end
        return f"Python's etprof.{function}", end

    def _argument(self, match: re.Match[str]) -> tuple[str, int]:
        """The words for the argument at `match` and its value, and where those end."""
        name, end = match["argument"] or match["counted"] or match["refused"], match.end()
        words = [flag_of(name)]
        if match["number"]:
            words.append(match["number"])
        elif match.string.startswith(("'", '"', "{", "[", "etprof."), end):
            value, end = _parse(match.string, end)
            words = _words(name, value) or words
        if name in _FILES and words[0] not in self._flags[self._command]:
            return _FILES[name], end
        return self._with_command(words) or match.string[match.start() : end], end

    def _with_command(self, words: list[str]) -> str:
        """Flags as they are typed, with their command if that is another; "" if none has them."""
        owners = [name for name, flags in self._flags.items() if words and words[0] in flags]
        typed = shlex.join(words)
        if self._command in owners:
            return typed
        if len(owners) > 1 and "generate" in owners:  # it shares most flags, and is the rarer
            owners.remove("generate")
        if len(owners) > 1:  # a saved profile does not say which of them made it
            return f"{typed} (of etprof {' or '.join(owners)})"
        return f"`etprof {owners[0]} {typed}`" if owners else ""


def flag_of(argument: str) -> str:
    """Of a `Recipe`'s `options`, each is one `--option`."""
    if argument == "options":
        return "--option"
    return f"--{argument.replace('_', '-')}"


def _parse(text: str, start: int) -> tuple[ast.expr | None, int]:
    """The shortest call or literal at `start`, and its end."""
    for closer in re.compile(r"[)}\]'\"]").finditer(text, start + 1):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(text[start : closer.end()], mode="eval").body, closer.end()
    return None, start


def _call_words(call: ast.Call) -> list[str]:
    """Of a recipe or a `profile` call. What is no literal, such as the model, is left out."""
    words = _words("recipe", call.args[0]) if call.args else []
    for keyword in call.keywords:
        words += _words(str(keyword.arg), keyword.value)
    return words


def _words(name: str, value: Any) -> list[str]:
    """The flags for an argument whose value is the syntax tree `value`."""
    if isinstance(value, ast.Call):
        return _call_words(value)
    try:
        literal = ast.literal_eval(value)
    except ValueError:  # a variable, or nothing that parses
        return []
    if literal is Ellipsis:
        return []
    if isinstance(literal, dict):
        pairs = [(flag_of(name), f"{key}={each}") for key, each in literal.items()]
    else:
        values = literal if isinstance(literal, list | tuple) else [literal]
        pairs = [(flag_of(name), "NAME" if each is Ellipsis else str(each)) for each in values]
    return [word for pair in pairs for word in pair]
