"""Hashes the content of any argument, with the same result in every process.

Hashing a pickle would not work: it stores a function's name but not its code, and a pickled tensor
contains its memory address.
"""

import hashlib
import logging
import os
import stat
import sys
import sysconfig
import uuid
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from etprof.upstream import private

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def fingerprint(value: Any) -> str:
    """Return a hash of `value`. If it cannot be read, return a random one, so it looks changed."""
    try:
        return _Hasher().digest(value)
    except Exception:  # the user's objects can raise anything
        return uuid.uuid4().hex


class _Hasher:
    def __init__(self) -> None:
        # Keyed by id(). Each value is kept alive, so that Python cannot reuse its id.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | complex | Enum):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "(a cycle)"
            self._seen[id(value)] = value, hashlib.sha256(self._content(value)).hexdigest()[:32]
        return self._seen[id(value)][1]

    def _content(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        if isinstance(value, str | os.PathLike):
            return ascii((os.fspath(value), _file_version(value))).encode()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _array_content(value)
        if isinstance(value, set | frozenset):
            return " ".join(sorted(map(self.digest, value))).encode()
        torch = sys.modules.get("torch")  # if it is not imported, there are no tensors
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
            dense = value.detach().cpu().to_dense().flatten()
            dense = dense.clone(memory_format=torch.contiguous_format)
            form = f"{value.dtype} {value.shape} {value.stride()}"
            return form.encode() + _array_content(dense.view(torch.uint8).numpy())
        return " ".join([type(value).__name__, *map(self.digest, _parts(value))]).encode()


def _array_content(array: np.ndarray) -> bytes:
    checksum = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{array.dtype} {array.shape} {checksum.hexdigest()}".encode()


def _file_version(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the size and modification time if the text names a file, such as a checkpoint."""
    try:
        status = Path(path).expanduser().stat()
    except (OSError, RuntimeError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _parts(value: Any) -> list[Any]:
    """The values that make up `value`."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, logging.Logger):  # it refers to every other logger
        return [value.name]
    return _graph_parts(value) or _object_parts(value)


def _graph_parts(value: Any) -> list[Any]:
    """Return the parts of an exported graph, or [] for any other value.

    Graphs are a special case because their nodes refer to much of the tracer's state.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.export.ExportedProgram):
        limits = str(value.range_constraints)
        return [value.graph_module, value.state_dict, value.constants, limits]
    if torch and isinstance(value, torch.fx.GraphModule):
        weights = private.own_parameters(value), private.own_buffers(value)
        return [value.code, dict(value.named_children()), *weights]
    return []


def _object_parts(value: Any) -> list[Any]:
    """Return what pickle would store. For an unpicklable object, return its attributes."""
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, RuntimeError, NotImplementedError):
        items = list(value.items()) if isinstance(value, Mapping) else None
        return [type(value), getattr(value, "__dict__", None), items]
    if isinstance(reduced, str):
        return [type(value), reduced]
    # The fourth and fifth entries are iterators over a container's items.
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _class_parts(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "builtins" or _is_installed(getattr(module, "__file__", None) or ""):
        return [kind.__module__, kind.__qualname__]
    members = {}
    for name, member in vars(kind).items():
        if isinstance(member, property):
            members[name] = member.fget
        elif isinstance(member, staticmethod | classmethod):
            members[name] = member.__func__
        elif isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            members[name] = member
    return [kind.__qualname__, kind.__bases__, members]


def _function_parts(function: FunctionType) -> list[Any]:
    """Return a function's code, defaults and closure.

    For the user's own functions, also return the globals that they read.
    """
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, held]
    if _is_installed(function.__code__.co_filename):
        return parts
    known = function.__globals__
    return [*parts, {name: known[name] for name in _names_in(function.__code__) if name in known}]


def _names_in(code: CodeType) -> list[str]:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]


def _is_installed(file: str) -> bool:
    """Whether the file belongs to an installed library, and not to the user's own code."""
    if file.startswith((_STANDARD_LIBRARY, "<frozen")):
        return True
    return "site-packages" in file or "dist-packages" in file
