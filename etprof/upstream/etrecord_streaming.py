"""Writes an ETRecord's weights straight into its file.

The stock writer first builds each graph's weights as bytes in memory, which is a copy of the model.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from etprof.upstream import graphs


class _Unsaved(NamedTuple):
    """Stands in for the bytes that `torch.save` would make of `tensors`."""

    tensors: dict[str, torch.Tensor]


class _Archive(zipfile.ZipFile):
    def writestr(self, name: str, data: Any) -> None:  # type: ignore[override]
        if not isinstance(data, _Unsaved):
            super().writestr(name, data)
            return
        with self.open(name, "w", force_zip64=True) as entry:
            torch.save(data.tensors, entry)


@contextmanager
def weights_to_file() -> Iterator[None]:
    """For the length of an `ETRecord.save`."""
    from executorch.devtools.etrecord import _etrecord
    from executorch.exir.serde import export_serialize

    serialize = export_serialize.serialize_torch_artifact

    def postpone(artifact: Any) -> Any:
        if isinstance(artifact, dict) and all(map(graphs.is_plain_tensor, artifact.values())):
            return _Unsaved(artifact)
        return serialize(artifact)  # it has its own way with fake tensors

    with (
        mock.patch.object(export_serialize, "serialize_torch_artifact", postpone),
        mock.patch.object(_etrecord, "ZipFile", _Archive),
    ):
        yield
