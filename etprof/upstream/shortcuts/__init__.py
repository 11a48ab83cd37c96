"""Patches that skip work of torch or ExecuTorch which cannot change the program.

Each shortcut depends on private behaviour, so it must save 5% of a profile's time or a copy of the
weights. benchmarks/shortcuts.py measures the time. ETPROF_SHORTCUTS=0 turns them all off.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal, NamedTuple

from etprof.errors import cause_of
from etprof.upstream.shortcuts import etrecord, export, inductor, retracing
from etprof.upstream.vulkan import shortcuts as vulkan
from etprof.upstream.xnnpack import shortcuts as xnnpack

# When a shortcut applies. "stock passes" is an XNNPACK lowering without any pass of the user's.
Scope = Literal["import", "lowering", "saving", "quantizer", "xnnpack", "stock passes", "vulkan"]


class Shortcut(NamedTuple):
    patch: Callable[[], AbstractContextManager[object]]
    scope: Scope
    saves: str


SHORTCUTS = [
    Shortcut(inductor.postpone_import, "import", "9% on ResNet-18"),
    Shortcut(export.list_operators_once, "lowering", "7% on BERT"),
    Shortcut(export.remember_lookups, "lowering", "50% on 500 Linears"),
    Shortcut(etrecord.share_weights_with_record, "lowering", "a copy of the weights"),
    Shortcut(etrecord.stream_weights, "saving", "a copy of the weights"),
    Shortcut(xnnpack.drop_training_patterns, "quantizer", "17% on BERT"),
    Shortcut(xnnpack.skip_second_decomposition, "xnnpack", "36% on 500 Linears"),
    Shortcut(xnnpack.skip_idle_passes, "xnnpack", "61% on 500 Linears"),
    Shortcut(xnnpack.skip_idle_retraces, "xnnpack", "54% on 500 Linears"),
    Shortcut(xnnpack.share_weights_with_delegate, "stock passes", "a copy of the weights"),
    Shortcut(retracing.compile_on_use, "stock passes", "15% on 500 Linears"),
    Shortcut(retracing.reuse_delegate_shapes, "stock passes", "8% on BERT"),
    Shortcut(vulkan.reuse_patterns, "vulkan", "seconds for each partition"),
]


def are_on() -> bool:
    return os.environ.get("ETPROF_SHORTCUTS") != "0"


@contextmanager
def take(*scopes: Scope) -> Iterator[dict[str, str]]:
    """Apply the shortcuts of these scopes. Yields the name of each that was skipped, and why.

    A patch looks up every name that it needs before it changes anything. So if one has moved, the
    patch fails here, and the lowering goes on without it.
    """
    skipped = {}
    with ExitStack() as stack:
        for shortcut in SHORTCUTS:
            if shortcut.scope in scopes and are_on():
                try:
                    stack.enter_context(shortcut.patch())
                except Exception as error:
                    skipped[shortcut.patch.__name__] = cause_of(error).splitlines()[0]
        yield skipped
