"""Writes a package's folder, without overwriting anything that etprof did not make.

contract.json lists the checksum of every other file. So a file is etprof's own only if it is listed
there and has not been edited since.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etprof.errors import EtprofError, stage
from etprof.formats import files

FORMAT, VERSION = "etprof package", 1
PROGRAM, WEIGHTS, CONTRACT, README = "model.pte", "model.ptd", "contract.json", "README.md"
BUNDLE, OPERATORS, SCRIPT = "test.bpte", "operators.yaml", "export.py"
STAGE = "Writing the package"
_ADVICE = "choose a folder that you can write to"


def check_folder(folder: files.FilePath, names: Iterable[str]) -> Path:
    """Check that files with these names may be written to `folder`, and return its path."""
    with stage(STAGE, _ADVICE):
        path = files.expanded(folder)
        _check_writable(path, names, _own_files(path))
    return path


def _check_writable(folder: Path, names: Iterable[str], own_files: set[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise EtprofError(STAGE, f"{folder} is a file, and not a folder", _ADVICE)
    for name in sorted(set(names) - own_files):
        if (folder / name).exists() or (folder / name).is_symlink():
            cause = f"{folder / name} is already there, and etprof did not make it as it is now"
            raise EtprofError(STAGE, cause, "choose another folder, or move that file yourself")
    files.check_can_create(folder / CONTRACT)


@contextmanager
def draft_for(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. Its files move to `folder` only if the block succeeds."""
    target = folder.resolve()
    nearest = next(each for each in (target, *target.parents) if each.exists())
    with stage(STAGE, _ADVICE), tempfile.TemporaryDirectory(prefix=".etprof-", dir=nearest) as top:
        draft = Path(top, "package")
        draft.mkdir()
        yield draft
        if target.exists():
            _replace_files(draft, target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(target)


def _replace_files(draft: Path, folder: Path) -> None:
    names = {file.name for file in draft.iterdir()}
    own_files = _own_files(folder)
    _check_writable(folder, names, own_files)  # again, since packaging takes a while
    # Remove the old files first, so that an interruption cannot leave a mix of two programs.
    for name in own_files - {CONTRACT}:
        (folder / name).unlink()
    for name in [CONTRACT, *(names - {CONTRACT})]:
        (draft / name).replace(folder / name)


def write_contract(draft: Path, contract: dict[str, Any]) -> None:
    """Write contract.json. Call this last, since it records the other files' checksums."""
    checksums = {file.name: sha256(file) for file in sorted(draft.iterdir())}
    content = {"format": FORMAT, "version": VERSION, **contract, "sha256": checksums}
    (draft / CONTRACT).write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def _own_files(folder: Path) -> set[str]:
    """The names of the files that an earlier package left in `folder`, and that are unchanged."""
    if not (folder / CONTRACT).is_file():
        return set()
    try:
        contract = json.loads((folder / CONTRACT).read_bytes())
        is_own, checksums = contract["format"] == FORMAT, dict(contract["sha256"])
    except (ValueError, TypeError, KeyError):
        return set()
    if not is_own:
        return set()
    listed = [file for file in folder.iterdir() if file.name in checksums and file.is_file()]
    return {CONTRACT, *(file.name for file in listed if sha256(file) == checksums[file.name])}


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
