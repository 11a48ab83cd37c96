"""Flags that stand for the library's arguments of the same name."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

from etprof.cli.advice import flag_of

Flags = dict[str, tuple[type, str]]  # the type and the help text of each argument


def add(parser: ArgumentParser, flags: Flags) -> None:
    for name, (kind, text) in flags.items():
        parser.add_argument(flag_of(name), type=kind, help=text)


def given(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values that the user typed, so that the library's defaults hold for the rest."""
    values = {name: getattr(arguments, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}
