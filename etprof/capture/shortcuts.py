"""Skips work of torch's that cannot change any backend's program.

It patches a private name, so it must save 5% of a profile: see benchmarks/shortcuts.py.
"""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest import mock


def list_operators_once() -> AbstractContextManager[Any]:
    """Each decomposition walks all of the dispatcher's operators, again for every namespace."""
    from torch._export import utils

    once = cache(utils._materialize_cpp_cia_ops)
    return mock.patch.object(utils, "_materialize_cpp_cia_ops", once)
