"""Finds and patches names of torch and ExecuTorch, with a clear error if one has moved."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from etprof.errors import EtprofError
from etprof.upstream.toolchain import INSTALL


def find(path: str) -> Any:
    """Import the object at `path`, which is written as "module:Class.attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        cause = f"etprof uses {path}, which the installed version does not have ({error})"
        raise EtprofError("Checking the install", cause, INSTALL) from error


def wrap(
    path: str, wrapper: Callable[..., Any], optional: bool = False
) -> AbstractContextManager[Any]:
    """Within the block, a call of the function at `path` becomes `wrapper(function, ...)`.

    An `optional` patch only adds detail to a result, so it is left out if the function has moved.
    """
    try:
        function = find(path)
    except EtprofError:
        if optional:
            return nullcontext()
        raise
    module, _, attributes = path.partition(":")
    class_name, _, name = attributes.rpartition(".")

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return mock.patch.object(find(f"{module}:{class_name}"), name, call)
