"""Shortcuts that keep an ETRecord from making copies of the weights."""

import copy
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from etprof.upstream import graphs
from etprof.upstream.patching import wrap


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
def stream_weights() -> Iterator[None]:
    """Write the weights straight into the file. `ETRecord.save` first builds them in memory."""

    def postpone(serialize: Any, artifact: Any) -> Any:
        if isinstance(artifact, dict) and all(map(graphs.is_plain_tensor, artifact.values())):
            return _Unsaved(artifact)
        return serialize(artifact)  # fake tensors need ExecuTorch's own handling

    with (
        wrap("executorch.exir.serde.export_serialize:serialize_torch_artifact", postpone),
        mock.patch("executorch.devtools.etrecord._etrecord.ZipFile", _Archive),
    ):
        yield


def share_weights_with_record() -> AbstractContextManager[Any]:
    """An ETRecord keeps a deep copy of the edge program. Let that copy share the parameters."""
    from executorch.exir import EdgeProgramManager

    def copy_without_weights(manager: Any, memo: dict[int, Any]) -> Any:
        for method in manager.methods:
            memo |= {id(each): each for each in manager.exported_program(method).parameters()}
        twin = copy.copy(manager)
        vars(twin).update(copy.deepcopy(vars(manager), memo))
        return twin

    return mock.patch.object(EdgeProgramManager, "__deepcopy__", copy_without_weights, create=True)
