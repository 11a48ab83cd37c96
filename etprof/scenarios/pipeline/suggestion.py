"""When a model does not export, finds parts that do, and adds the call to profile them."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.model.inputs import Batch
from etprof.scenarios.pipeline import choosing
from etprof.scenarios.pipeline.application import FORWARD, open_application

TIME_LIMIT_S = 20  # no further export starts after this


@contextmanager
def suggesting_parts(
    model: Any,
    example: Batch | None,
    method: str,
    is_dynamic: bool,
    progress: Callable[[str], None],
) -> Iterator[None]:
    """If export fails in the block, add to the error's advice. Open the `Subject` inside it."""
    try:
        yield
    except EtprofError as error:
        if error.stage != "Export" or not isinstance(model, torch.nn.Module) or not example:
            raise
        choice = _find_parts(model, example, method, is_dynamic, progress)
        parts = [site.name for site in choice.parts]
        exports_whole = method == FORWARD and parts == [FORWARD]
        if parts and not exports_whole:
            error.advice += (
                ".\nOr profile the parts that do export, with the rest in PyTorch: "
                f"etprof.profile_pipeline(model, {_inputs_code(example, method)}, parts={parts})"
            )
        if not choice.is_complete:
            error.advice += (
                f".\nThe search for parts that export stopped after {TIME_LIMIT_S} s. "
                "etprof.profile_pipeline looks for all of them, if you leave parts= out"
            )
        raise


def _find_parts(
    model: torch.nn.Module,
    example: Batch,
    method: str,
    is_dynamic: bool,
    progress: Callable[[str], None],
) -> choosing.Choice:
    def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (module if method == FORWARD else getattr(module, method))(*args, **kwargs)

    deadline = time.monotonic() + TIME_LIMIT_S
    try:
        with open_application(model, [example], call) as application, ExitStack() as stack:
            # If dynamic_shapes is at fault, the model itself exports without them.
            failed = [application.model] if method == FORWARD and not is_dynamic else []
            return choosing.choose(application, None, stack, progress, failed, deadline)
    except EtprofError:  # the export's own error is the one to report
        return choosing.Choice()


def _inputs_code(example: Batch, method: str) -> str:
    """`profile`'s example and method, as arguments of `profile_pipeline`."""
    if method == FORWARD and not (example.args and example.kwargs):
        return "[kwargs]" if example.kwargs else "[args]"
    function = "model" if method == FORWARD else f"model.{method}"
    inputs = "[args]" if example.args else "[()]"
    arguments = "*args, **kwargs" if example.kwargs else "*args"
    return f"{inputs}, call=lambda model, *args: {function}({arguments})"
