"""Extracts the ETDump and debug buffer from a bare-metal runner's console log.

The runner prints each as a shell command: `echo "<base64>" | base64 -d >name.bin`. A terminal may
wrap that line, add timestamps, and mix in other output.
"""

import base64
import re
from pathlib import Path

# A dump has "ED00" at byte 8, so its base64 has "RDAw" at character 12.
_DUMP = re.compile(r"[A-Za-z0-9+/]{12}RDAw")
_COMMAND = re.compile(r'echo "([^"]*)(?:"\s*\|[^>]*>\s*(\S*)|\Z|")')
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TIMESTAMP = re.compile(r"\[[^\]]*\]:?|[\d:.,TZ+/ -]*\d[:.]\d[\d:.,TZ+-]*(?:\s*(?:->|[>|])|\s)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}|={1,2}")


def dumps(file: Path) -> list[memoryview]:
    """Return each dump in the log, even a truncated one. The list is empty for other files."""
    return [_decode(text) for text, _ in _commands(file) if _DUMP.match(text)]


def debug_buffer(file: Path) -> memoryview | None:
    """The last debug buffer in the log."""
    found = [text for text, name in _commands(file) if name.startswith("debug_buffer")]
    return _decode(found[-1]) if found else None


def _commands(file: Path) -> list[tuple[str, str]]:
    """Return each command's base64 text and the name of the file that it writes."""
    # The commands are ASCII, so dropping zero bytes also handles logs saved as UTF-16.
    text = _COLOUR.sub("", file.read_bytes().replace(b"\0", b"").decode("ascii", "ignore"))
    return [(_unwrap(quoted), name) for quoted, name in _COMMAND.findall(text)]


def _unwrap(quoted: str) -> str:
    """The base64 in a quoted text, without the timestamps and the lines of other output."""
    parts = []
    for line in quoted.splitlines():
        stamp = _TIMESTAMP.match(line)
        rest = line[stamp.end() :] if stamp else line
        if _BASE64.fullmatch(rest.strip()):
            parts.append(rest.strip())
    return "".join(parts)


def _decode(text: str) -> memoryview:
    """Decode as much as there is, so that truncation can be detected from the dump's header."""
    return memoryview(base64.b64decode(text[: len(text) - len(text) % 4]))
