"""Shortcuts for a Vulkan lowering."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

_cached = cache(cache)  # gives the same cached version of a function every time


@contextmanager
def reuse_patterns() -> Iterator[None]:
    """Export the patterns that the backend fuses only once, and not again for each partition."""
    from executorch.backends.vulkan.patterns import fusable_patterns

    with ExitStack() as stack:
        for entry in fusable_patterns.values():
            if export := entry.get_graphs_fn:
                stack.enter_context(mock.patch.object(entry, "get_graphs_fn", _cached(export)))
        yield
