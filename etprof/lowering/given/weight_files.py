"""Joins a program's .ptd weight files into one, for the runtime."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etprof.errors import stage
from etprof.formats import files
from etprof.formats.folder import Folder
from etprof.upstream import private


def write(manager: Any, folder: Folder) -> Path | None:
    """Write the external weights of an `ExecutorchProgramManager`, if it has any, as one file."""
    advice = "check the temporary folder's free space"
    with stage("Writing the weights", advice), tempfile.TemporaryDirectory() as scratch:
        manager.write_tensor_data_to_file(scratch)
        parts = sorted(Path(scratch).iterdir())
        return join(parts, folder) if parts else None


def join(parts: Sequence[files.FilePath], folder: Folder) -> Path:
    """One .ptd with every entry of `parts`, since the runtime's Python binding takes only one."""
    if len(parts) == 1:
        with folder.create(".ptd") as path:
            shutil.copyfile(files.expect(parts[0], "ptd"), path)
        return folder.file(".ptd")

    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer = FlatTensorSerializer()
    buffers: list[bytes] = []
    entries = {}
    for part in parts:
        with files.reading(part):
            payload = serializer.deserialize(private.Cord(files.expect(part, "ptd").read_bytes()))
        for key, entry in payload.named_data.items():
            entries[key] = replace(entry, buffer_index=len(buffers) + entry.buffer_index)
        buffers += payload.buffers
    with folder.create(".ptd") as path, path.open("wb") as stream:
        serializer.serialize(private.DataPayload(buffers, entries)).write_to_file(stream)
    return folder.file(".ptd")
