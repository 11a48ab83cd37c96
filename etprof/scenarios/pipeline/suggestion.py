"""When a model does not export, finds parts that do, and adds the call to profile them."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.model.inputs import Batch
from etprof.scenarios.pipeline import choosing
from etprof.scenarios.pipeline.application import open_application

TIME_LIMIT_S = 20  # no further export starts after this


@contextmanager
def suggesting_parts(
    model: Any, example: Batch | None, progress: Callable[[str], None]
) -> Iterator[None]:
    """If export fails in the block, add to the error's advice. Open the `Subject` inside it."""
    try:
        yield
    except EtprofError as error:
        if error.stage == "Export" and isinstance(model, torch.nn.Module) and example:
            error.advice += _suggestion(model, example, progress)
        raise


def _suggestion(model: torch.nn.Module, example: Batch, progress: Callable[[str], None]) -> str:
    deadline = time.monotonic() + TIME_LIMIT_S
    try:
        with open_application(model, [example]) as application, ExitStack() as stack:
            choice = choosing.choose(
                application, None, stack, progress, [application.model], deadline
            )
    except EtprofError:  # the export's own error is the one to report
        return ""
    if not choice.parts:
        return ""
    parts = [site.name for site in choice.parts]
    text = (
        ".\nOr profile the parts that do export, with the rest in PyTorch: "
        f"etprof.profile_pipeline(model, {_inputs_code(example)}, parts={parts})"
    )
    if not choice.is_complete:
        text += f"\nThose were found in {TIME_LIMIT_S} s. Leave parts= out to look for more"
    return text


def _inputs_code(example: Batch) -> str:
    """`profile`'s example as the arguments of `profile_pipeline`."""
    if not example.kwargs:
        return "[args]"
    if not example.args:
        return "[kwargs]"
    return "[args], call=lambda model, *args: model(*args, **kwargs)"
