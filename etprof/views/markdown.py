"""Puts a user's text into Markdown so that it stays text, and without the folders of any path."""

import re

from etprof.views.wording import pathless, printable


def code(text: str) -> str:
    """Format text as inline code, which also stops GitHub from linking @mentions and #issues."""
    text = _plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#@!]|:(?=//)", r"\\\g<0>", _plain(text))


def _plain(text: str) -> str:
    return printable(pathless(text).replace("\n", " "))
