"""Detects file types, rejects bad files early, and writes files atomically."""

import codecs
import mmap
import os
import re
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from etprof.errors import EtprofError, stage
from etprof.formats import console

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
_OLD_CHECKPOINT = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF"  # torch.save's older, non-zip format
_BYTE_ORDER_MARKS = b"\0\xef\xbb\xbf\xff\xfe"  # includes the zero bytes of UTF-16 text
_WRITE_ADVICE = "choose a file in a folder that you can write to"
_DOWNLOAD_AGAIN = (
    "download the file itself. On Hugging Face its address has /resolve/ in place of /blob/, and a "
    "gated model needs a login; on GitHub, use the Raw link"
)
# Files often mistaken for the real one: a pattern for their start, a description, and advice.
_PLACEHOLDERS = (
    (
        rb"version https://(git-lfs|hawser)\.github\.com/spec/",
        "a Git LFS pointer: a few lines of text that stand for a file that was not downloaded",
        "`git lfs install` and then `git lfs pull` in its repository, or download the file itself",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "a git-annex pointer: a line of text that stands for a file that was not downloaded",
        "`git annex get` in its repository",
    ),
    (
        rb'(?s)<!doctype html.*<meta name="generator" content="etprof">',
        "an etprof report, which is a page for a browser",
        "pass the result's own files, or the .json that save() writes",
    ),
    (rb"<!doctype html|<html", "a web page (HTML), saved in the file's place", _DOWNLOAD_AGAIN),
    (
        rb'(<\?xml[^>]*>\s*)?<Error>|\{\s*"error"\s*:|(404: |Entry |Repository )?not found\s*$'
        rb"|Invalid username or password|Access to model \S+ is restricted",
        "a server's error message, saved by a download that failed",
        _DOWNLOAD_AGAIN,
    ),
)


def reading(
    path: FilePath, advice: str = "make the file again; it may be cut short"
) -> AbstractContextManager[None]:
    """Turn any exception in the block into an `EtprofError` about reading this file."""
    return stage(f"Reading {Path(path).name}", advice)


def refusal(path: FilePath, cause: str, advice: str) -> EtprofError:
    return EtprofError(f"Reading {Path(path).name}", cause, advice)


def expanded(path: FilePath) -> Path:
    """Expand a leading `~`, unless it names no user's home folder, as in "~old.json"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on those)


def existing(path: FilePath, limit: int = MAX_FILE_BYTES) -> Path:
    """Check that `path` is a regular, non-empty file of at most `limit` bytes, and return it."""
    if not isinstance(path, str | os.PathLike):
        cause = f"expected a path, and got {type(path).__name__}"
        raise EtprofError("Reading a file", cause, "pass the file's path")
    file = expanded(path)
    with reading(file, "check the path"):
        if not file.is_file():
            fault = "is not a file" if file.exists() else "does not exist"
            raise refusal(file, f"{file} {fault}", "check the path")
        size = file.stat().st_size
    if not size:
        advice = "make or download it again, and check that this finishes"
        raise refusal(file, "the file is empty", advice)
    if size > limit:
        cause = f"it is too large: {size:,} bytes, and the limit is {limit:,}"
        raise refusal(file, cause, "use a smaller file")
    _reject_placeholder(file)
    return file


def _reject_placeholder(file: Path) -> None:
    with reading(file), file.open("rb") as stream:
        text = stream.read(1024).removeprefix(codecs.BOM_UTF8).lstrip()
    for start, what, advice in _PLACEHOLDERS:
        if re.match(start, text, re.IGNORECASE):
            raise refusal(file, f"it is {what}", advice)


def kind_of(path: FilePath) -> str:
    """Detect the file's type from its content, and return a key of `KINDS`."""
    file = existing(path)
    with reading(file), file.open("rb") as stream:
        head = stream.read(64)
        for kind, magic in _MAGIC.items():
            if re.match(magic, head, re.DOTALL):
                return kind
        if head.startswith(b"PK"):
            return _kind_of_zip(file)
        if re.match(_OLD_CHECKPOINT, head, re.DOTALL):
            raise _checkpoint_refusal(file)
        if file.stat().st_size <= MAX_JSON_BYTES and console.dumps(file):
            return "etdump"
    text = head.translate(None, _BYTE_ORDER_MARKS).lstrip()
    return "saved" if text.startswith(b"{") else "unknown"


def is_raw_dump(data: memoryview) -> bool:
    """Return whether the bytes start like a binary ETDump, as opposed to a console log."""
    return bool(re.match(_MAGIC["etdump"], data[:12], re.DOTALL))


def _kind_of_zip(file: Path) -> str:
    entries = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
    # A truncated ETRecord can look like a valid zip, because it has zips of weights inside it.
    if not any(entry.header_offset == 0 for entry in entries):
        cause = "it is a zip archive that is cut short or corrupt"
        raise refusal(file, cause, "copy or make it again")
    names = [entry.filename for entry in entries]
    if "ETRECORD_V0" in names:
        return "etrecord"
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        return "pt2"
    if any(name.endswith("/data.pkl") for name in names):
        raise _checkpoint_refusal(file)
    return "unknown"


def _checkpoint_refusal(file: Path) -> EtprofError:
    """Checkpoints are never opened: unpickling can run any code, and most hold only weights."""
    cause = "it is a PyTorch checkpoint, from torch.save or TorchScript, not an exported program"
    advice = "load its weights into your nn.Module and profile that, or torch.export.save a .pt2"
    return refusal(file, cause, advice)


def expect(path: FilePath, kind: str) -> Path:
    """Check that `path` is a file of the given kind, and return it."""
    found = kind_of(path)
    if found != kind:
        cause = f"expected {KINDS[kind]}, but it is {KINDS[found]}"
        raise refusal(path, cause, "check which file goes where")
    return existing(path)


def mapped(file: Path) -> memoryview:
    """Memory-map the file, so that a .pte's weights are not read from disk unless needed."""
    with file.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` on success and deleted on failure.

    A file that is replaced keeps its mode.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if replaces := path.exists():
            # so that others cannot read a private file while it is being written
            draft.touch(0o600)
        yield draft
        if replaces:
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_can_create(path: Path) -> None:
    """Raise an `OSError` unless something can be made at `path`. It leaves nothing behind."""
    path = path.resolve()
    nearest = next(folder for folder in path.parents if folder.exists())
    try:
        trial = tempfile.TemporaryDirectory(prefix=".etprof-", dir=nearest)
    except OSError as error:  # the original message would name the temporary folder
        raise OSError(error.errno, error.strerror, str(nearest)) from None
    with trial:
        Path(trial.name, path.relative_to(nearest)).mkdir(parents=True)


def check_writable(path: FilePath, signature: str) -> Path:
    """Check, without writing, that `write_text` may write to `path`, and return the path."""
    writing = f"Writing {path}"
    with stage(writing, _WRITE_ADVICE):
        file = expanded(path)
        if file.exists():
            if not file.is_file():
                raise EtprofError(writing, "it is not a file", "name a file")
            with file.open(encoding="utf-8", errors="replace") as stream:
                head = stream.read(1024)
            if head and not re.search(signature, head):
                cause = "a file that etprof did not make, or one of another kind, is already there"
                raise EtprofError(
                    writing, cause, "choose another name, or remove that file yourself"
                )
        check_can_create(file)
    return file


def write_text(path: FilePath, text: str, signature: str) -> Path:
    """Write `text` atomically. An existing file is replaced only if it is one of etprof's own.

    `signature` is a pattern that the first kilobyte of every file of this kind matches.
    """
    file = check_writable(path, signature)
    with stage(f"Writing {path}", _WRITE_ADVICE):
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomically(file.resolve()) as draft:
            draft.write_text(text, encoding="utf-8", newline="")
    return file
