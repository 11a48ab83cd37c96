"""Telling files apart, refusing bad ones quickly, and writing without loss."""

import mmap
import os
import re
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from etprof.errors import EtprofError, stage

FilePath = str | os.PathLike[str]

MAX_FILE_BYTES = 16 << 30
MAX_JSON_BYTES = 512 << 20  # a saved profile, or one unpacked graph of an ETRecord

KINDS = {
    "pte": "an ExecuTorch program (.pte)",
    "bpte": "a bundled program (.bpte)",
    "ptd": "a weights file (.ptd)",
    "etdump": "an ETDump",
    "etrecord": "an ETRecord",
    "pt2": "an exported program (.pt2)",
    "saved": "a saved etprof result",
    "unknown": "not a file that etprof knows",
}
_MAGIC = {
    "pte": rb"....ET\d\d",
    "bpte": rb"....BP\d\d",
    "ptd": rb"....FT\d\d",
    "etdump": rb".{4}(.{4})?ED\d\d",
}


def reading(
    path: FilePath, advice: str = "make the file again; it may be cut short"
) -> AbstractContextManager[None]:
    return stage(f"Reading {Path(path).name}", advice)


def refusal(path: FilePath, cause: str, advice: str) -> EtprofError:
    return EtprofError(f"Reading {Path(path).name}", cause, advice)


def existing(path: FilePath, limit: int = MAX_FILE_BYTES) -> Path:
    """`path`, once it is known to be a plain file of a size that can be read."""
    if not isinstance(path, str | os.PathLike):
        raise EtprofError(
            "Reading a file",
            f"expected a path, and got {type(path).__name__}",
            "pass the file's path",
        )
    file = Path(path).expanduser()
    with reading(file, "check the path"):
        if not file.is_file():
            raise refusal(
                file,
                f"{file} " + ("is not a file" if file.exists() else "does not exist"),
                "check the path",
            )
        size = file.stat().st_size
    if not size:
        raise refusal(
            file, "the file is empty", "make it again, and check that the writer finished"
        )
    if size > limit:
        raise refusal(
            file,
            f"it is too large: {size:,} bytes, and the limit is {limit:,}",
            "use a smaller file",
        )
    return file


def kind_of(path: FilePath) -> str:
    """A key of `KINDS`, judged by content."""
    file = existing(path)
    with reading(file), file.open("rb") as stream:
        head = stream.read(64)
        for kind, magic in _MAGIC.items():
            if re.match(magic, head, re.DOTALL):
                return kind
        if head.startswith(b"PK"):
            entries = zipfile.ZipFile(stream).infolist() if zipfile.is_zipfile(stream) else []
            # Without its end, an ETRecord can pass for the last archive of weights that is stored inside it.
            if not any(entry.header_offset == 0 for entry in entries):
                raise refusal(
                    file,
                    "it is a zip archive that is cut short or corrupt",
                    "copy or make it again",
                )
            names = [entry.filename for entry in entries]
            if "ETRECORD_V0" in names:
                return "etrecord"
            if any(
                name.endswith(("archive_format", "serialized_exported_program.json"))
                for name in names
            ):
                return "pt2"
    return (
        "saved"
        if head.translate(None, b"\0\xef\xbb\xbf\xff\xfe").lstrip().startswith(b"{")
        else "unknown"
    )


def expect(path: FilePath, kind: str) -> Path:
    found = kind_of(path)
    if found != kind:
        raise refusal(
            path, f"expected {KINDS[kind]}, but it is {KINDS[found]}", "check which file goes where"
        )
    return existing(path)


def mapped(file: Path) -> memoryview:
    """The file's bytes, read only as they are touched: most of a .pte is weights that nothing here needs."""
    with file.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block ends well, and vanishes if not."""
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: FilePath, text: str, signature: str) -> Path:
    """Write `text` atomically. An existing file is replaced only if it starts out as etprof's own do.

    `signature` is a pattern that the first kilobyte of every file of this kind matches.
    """
    with stage(f"Writing {path}", "choose a file in a folder that you can write to"):
        file = Path(path).expanduser()
        if file.exists():
            if not file.is_file():
                raise EtprofError(f"Writing {path}", "it is not a file", "name a file")
            with file.open(encoding="utf-8", errors="replace") as stream:
                head = stream.read(1024)
            if head and not re.search(signature, head):
                cause = "a file that etprof did not make, or one of another kind, is already there"
                raise EtprofError(
                    f"Writing {path}", cause, "choose another name, or remove that file yourself"
                )
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomically(file.resolve()) as draft:
            draft.write_text(text, encoding="utf-8", newline="")
    return file
