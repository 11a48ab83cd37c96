"""A .pte, with each delegate's blob read by that delegate's reader."""

from etprof.formats.pte import read, read_all

__all__ = ["read", "read_all"]
