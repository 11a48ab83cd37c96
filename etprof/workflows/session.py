"""How every workflow that runs a model starts. The arguments are checked before torch is imported, which is slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from etprof.capture import timing, toolchain

if TYPE_CHECKING:
    from etprof.workflows.from_model import Request

_OPTIONS = ("clock_hz", "sram_budget")  # of a recipe, which a call may also give directly


@contextmanager
def started(
    steps: int, args: Any, kwargs: Any, *, metrics: Any = None, **given: Any
) -> Iterator["Request"]:
    """The request for a call's arguments, inside a session whose progress bar has `steps` steps."""
    given["threads"] = timing.check(given.get("runs"), given.get("threads"))
    options = {name: value for name in _OPTIONS if (value := given.pop(name, None)) is not None}
    with toolchain.session(steps, given["threads"]) as progress:
        from etprof.capture import inputs
        from etprof.workflows import from_model, measure

        example, named = inputs.example(args, kwargs), measure.named_metrics(metrics)
        yield from_model.Request(example, progress, options=options, metrics=named, **given)
