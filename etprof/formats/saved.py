"""Saved results: the records of `Measurement` as strict, versioned JSON."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from etprof.formats import files
from etprof.records.generation import Transcript
from etprof.records.measurement import Measurement
from etprof.records.pipeline import Breakdown
from etprof.records.values import plain

VERSION = 1
SIGNATURE = r'"format":\s*"etprof"'
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # strict JSON stores these as strings


@dataclass(frozen=True)
class SavedProfile:
    measurement: Measurement
    files: dict[str, str] = field(default_factory=dict)  # relative to the saved file
    checksums: dict[str, str] = field(default_factory=dict)  # keyed like `files`
    # the sweep settings that produced this profile
    settings: dict[str, str] = field(default_factory=dict)
    # A language model is saved as its decode profile, with these extra fields.
    prefill: "SavedProfile | None" = None
    transcript: Transcript | None = None
    encoder: "SavedProfile | None" = None
    candidates: "dict[str, SavedProfile]" = field(default_factory=dict)  # of its search
    # A pipeline is saved as a profile whose layers are its parts, with these.
    parts: "dict[str, SavedProfile]" = field(default_factory=dict)
    breakdown: Breakdown | None = None

    def labelled(self, label: str | None) -> "SavedProfile":
        """Return the entry with the name that `etprof.history` shows. None leaves it as it is."""
        if label is None:
            return self
        environment = self.measurement.environment | {"label": str(label)}
        return replace(self, measurement=replace(self.measurement, environment=environment))


@dataclass(frozen=True)
class Document:
    format: str
    version: int
    kind: str  # "profile", "generation", "pipeline" or "comparison"
    profiles: dict[str, SavedProfile]
    # the cause of each failed variant, by name
    failures: dict[str, str] = field(default_factory=dict)
    order: tuple[str, ...] = ()  # the names of all variants, including failed ones


def dumps(document: Document) -> str:
    import msgspec

    content = msgspec.to_builtins(document, enc_hook=plain, str_keys=True)
    strict = json.loads(json.dumps(content), parse_constant=str)  # a bare NaN becomes "NaN"
    return json.dumps(strict, separators=(",", ":"))


def loads(text: str | bytes, name: files.FilePath = "the saved result") -> Document:
    import msgspec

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
        document = msgspec.convert(content, Document, strict=False, str_keys=True)
    for entry in document.profiles.values():
        _restore_entry(entry)
    return document


def _restore_entry(entry: SavedProfile) -> None:
    _restore_numbers(entry.measurement)
    members = entry.encoder, entry.prefill, *entry.parts.values(), *entry.candidates.values()
    for member in filter(None, members):
        _restore_entry(member)


def _restore_numbers(measurement: Measurement) -> None:
    """Convert "NaN" and "Infinity" back to floats in fields that may hold numbers or text."""
    events = measurement.trace.events if measurement.trace else ()
    mixed: list[dict[str, Any]] = [measurement.facts, *(event.details for event in events)]
    for values in mixed:
        values |= {key: float(value) for key, value in values.items() if value in _NOT_FINITE}
    for candidate in measurement.candidates.values():
        _restore_numbers(candidate)


def write(path: files.FilePath, document: Document) -> Path:
    return files.write_text(path, dumps(document), SIGNATURE)


def read(path: files.FilePath) -> Document:
    file = files.expect(files.existing(path, files.MAX_JSON_BYTES), "saved")
    with files.reading(file):
        return loads(file.read_bytes(), file)


def read_profile(path: files.FilePath) -> SavedProfile:
    document = read(path)
    if document.kind == "comparison" or "" not in document.profiles:
        advice = 'save one variant: comparison["int8"].save(...)'
        raise files.refusal(path, "it does not hold one profile", advice)
    return document.profiles[""]


def relative(file: Path, saved: files.FilePath) -> str:
    """Return `file` relative to the saved result, so that their folder can be moved."""
    folder = files.expanded(saved).resolve().parent
    return Path(os.path.relpath(file.resolve(), folder)).as_posix()
