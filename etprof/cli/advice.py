"""Rewrites the library's advice for the command line, replacing Python arguments with flags."""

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
# Matches an etprof function, or a keyword argument with or without a value ("Pass runs=.").
# A numeric value matches only after "use", since a variant can be named "sram_budget=20000".
_PYTHON = re.compile(
    r"(?<![\w./=(-])(?:etprof\.(?P<function>profile|inspect|check|tune|compare|Recipe)(?![\w/-])"
    r"|(?P<argument>[a-z][a-z_]*)=(?=[\s,.;:){\['\"]|$|etprof\.Recipe\())"
    r"|(?<=\b[Uu]se\s)(?P<counted>[a-z_]+)=(?P<number>\d+)"
    r"|(?<=failed: )(?P<refused>[a-z_]+)(?= is )"
)
_NAMED_FILE = re.compile(rf"\b({'|'.join(_FILES)})=,\s+(the [^,]+),")


class Advice:
    """Rewrites advice for one command.

    Advice about a saved profile may name the flags of another command: the one that made the
    profile.
    """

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
        """If the command has no such flag, turn "Pass pte=, the program, to" into plain words."""
        return match[0] if flag_of(match[1]) in self._flags[self._command] else match[2]

    def _function(self, match: re.Match[str]) -> tuple[str, int]:
        """Return the replacement for the function or call at `match`, and its end index."""
        function, call, end = match["function"], None, match.end()
        if match.string.startswith("(", end):
            call, end = _parse(match.string, match.start())
        builds = function in ("Recipe", "profile") and isinstance(call, ast.Call)
        if builds and (flags := self._with_command(_flags_for("recipe", call))):
            return flags, end
        end = max(end, match.end())
        if function in self._flags:
            return f"`etprof {function}`", end
        return f"Python's etprof.{function}", end

    def _argument(self, match: re.Match[str]) -> tuple[str, int]:
        """Return the replacement for the argument at `match`, and its value's end index."""
        name, end = match["argument"] or match["counted"] or match["refused"], match.end()
        words = [flag_of(name)]
        if match["number"]:
            words.append(match["number"])
        elif match.string.startswith(("'", '"', "{", "[", "etprof."), end):
            value, end = _parse(match.string, end)
            words = _flags_for(name, value) or words
        if name in _FILES and words[0] not in self._flags[self._command]:
            return _FILES[name], end
        return self._with_command(words) or match.string[match.start() : end], end

    def _with_command(self, words: list[str]) -> str:
        """Join flags as the user would type them, naming their command if it is not this one.

        Returns "" if no command has the flag.
        """
        owners = [name for name, flags in self._flags.items() if words and words[0] in flags]
        typed = shlex.join(words)
        if self._command in owners:
            return typed
        for similar in ("compare", "optimize", "generate"):  # they share flags with `profile`
            if len(owners) > 1 and similar in owners:
                owners.remove(similar)
        if len(owners) > 1:  # a saved profile does not say which of them made it
            return f"{typed} (of etprof {' or '.join(owners)})"
        return f"`etprof {owners[0]} {typed}`" if owners else ""


def flag_of(argument: str) -> str:
    """Return the flag for a Python argument. A recipe's `options` become repeated `--option`s."""
    if argument == "options":
        return "--option"
    return f"--{argument.replace('_', '-')}"


def _parse(text: str, start: int) -> tuple[ast.expr | None, int]:
    """Parse the shortest call or literal that begins at `start`. Return it and its end index."""
    for closer in re.compile(r"[)}\]'\"]").finditer(text, start + 1):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(text[start : closer.end()], mode="eval").body, closer.end()
    return None, start


def _flags_for_call(call: ast.Call) -> list[str]:
    """Return the flags for a `Recipe` or `profile` call, skipping non-literal arguments."""
    words = _flags_for("recipe", call.args[0]) if call.args else []
    for keyword in call.keywords:
        words += _flags_for(str(keyword.arg), keyword.value)
    return words


def _flags_for(name: str, value: Any) -> list[str]:
    """Return the flags for one argument, given the syntax tree of its value."""
    if isinstance(value, ast.Call):
        return _flags_for_call(value)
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
