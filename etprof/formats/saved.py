"""Saved results: the records of `Measurement` as strict, versioned JSON."""

import functools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etprof.formats import files
from etprof.records.measurement import Measurement

VERSION = 1
_SIGNATURE = r'"format":\s*"etprof"'


@dataclass(frozen=True)
class SavedProfile:
    measurement: Measurement
    files: dict[str, str] = field(default_factory=dict)  # relative to the saved file


@dataclass(frozen=True)
class Document:
    format: str
    version: int
    kind: str  # "profile" or "comparison"
    profiles: dict[str, SavedProfile]
    failures: dict[str, str] = field(default_factory=dict)  # a variant that failed, and the cause
    order: tuple[str, ...] = ()  # of all variants, failed ones too


@functools.cache
def _adapter() -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # A dataclass takes no configuration from an adapter, but a list of one does.
    return TypeAdapter(list[Document], config=ConfigDict(ser_json_inf_nan="strings"))


def dumps(document: Document) -> str:
    as_list = _adapter().dump_json([document], warnings=False).decode()
    return as_list[1:-1]


def loads(text: str | bytes, name: files.FilePath = "the saved result") -> Document:
    again = "save the result again"
    with files.reading(name, again):
        try:
            content = json.loads(text)
        except ValueError as error:
            raise files.refusal(name, f"it is not whole JSON ({error})", again) from error
        if not isinstance(content, dict) or content.get("format") != "etprof":
            cause = "it is JSON, but not a saved etprof result"
            raise files.refusal(name, cause, "pass a file written by save()")
        version = content.get("version")
        if version != VERSION:
            cause = f"it has format version {version!r}, and this etprof reads version {VERSION}"
            raise files.refusal(name, cause, "upgrade etprof")
        document: Document = _adapter().validate_python([content])[0]
        return document


def write(path: files.FilePath, document: Document) -> Path:
    return files.write_text(path, dumps(document), _SIGNATURE)


def read(path: files.FilePath) -> Document:
    file = files.expect(files.existing(path, files.MAX_JSON_BYTES), "saved")
    with files.reading(file):
        return loads(file.read_bytes(), file)


def relative(file: Path, saved: files.FilePath) -> str:
    """How a saved file names another: a result that moves with its folder keeps its files."""
    folder = Path(saved).expanduser().resolve().parent
    return Path(os.path.relpath(file.resolve(), folder)).as_posix()
