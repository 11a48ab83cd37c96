"""Lets a model that calls `Tensor.view` be exported with channels_last inputs.

A convolution keeps its input's layout, and `view` cannot flatten a channels_last tensor. The model
is right for the inputs that it was written for, so etprof makes the tensor contiguous first, as
`reshape` and `flatten` do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode

from etprof.errors import EtprofError
from etprof.upstream import private

_VIEWS = (
    torch.Tensor.view,
    torch.Tensor.view_as,
    torch.ops.aten.view.default,
    torch.ops.aten.view_as.default,
)


@contextmanager
def allowing_views() -> Iterator[None]:
    """While exporting, run `view` on a contiguous copy if the tensor's layout does not allow it."""
    with _CopyBeforeView() as mode:
        yield
    # A copy does not share memory as a view does, so an in-place write would now give other
    # results.
    if any(private.write_count(tensor) != version for tensor, version in mode.versions):
        raise EtprofError(
            "Export",
            "the model writes in place to a view or to its base, and with channels_last inputs "
            "that view has to be a copy",
            "make that write out of place, or build with options={'channels_last': False}",
        )


class _CopyBeforeView(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Each copied tensor and its copy, with their version counters at the time of copying.
        self.versions: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _VIEWS and not _can_view(function, args, kwargs):
            base, copy = args[0], args[0].contiguous()
            self.versions += [(base, private.write_count(base)), (copy, private.write_count(copy))]
            args = (copy, *args[1:])
        return function(*args, **kwargs)


def _can_view(view: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Tries the call without recording it in the graph."""
    try:
        with disable_proxy_modes_tracing():
            view(*args, **kwargs)
    except (RuntimeError, ValueError):
        return False
    return True
