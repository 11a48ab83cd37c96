"""Moved to `etprof.delegates.board`."""

from etprof.delegates.board import by_instruction, figures, notes

__all__ = ["by_instruction", "figures", "notes"]
