"""Runs the user's code with each part's programs standing in for the part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from etprof.devices.session import Runner
from etprof.lowering.built_program import Built, Plan
from etprof.model import state
from etprof.model.workload import arrays_of
from etprof.scenarios.pipeline import exporting, recording, structure
from etprof.scenarios.pipeline.application import Application, Site
from etprof.scenarios.pipeline.choosing import Part
from etprof.scenarios.pipeline.recording import Recorder
from etprof.scenarios.pipeline.result_errors import Result, read_result

_STAGE = "Running your code with the parts on ExecuTorch"


class StandIn:
    """A handler that sends each call to the program that takes it.

    The runtime's results can lead to a call that PyTorch's did not, as when a detector keeps one
    more box. That call runs in PyTorch, and `unforeseen` records it.
    """

    def __init__(
        self, part: Part, builds: Sequence[Built], runners: Sequence[Runner], model: torch.nn.Module
    ) -> None:
        self._part, self._programs = part, list(zip(part.exported, builds, runners))
        self._count = 0
        self._versions: Any = None
        self.unforeseen = Recorder(part.recorder.site, model)

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments = structure.flatten(recording.in_order(args, kwargs))
        number, self._count = self._count, self._count + 1
        for exported, built, runner in self._programs:
            if not exported.signature.takes(arguments):
                continue
            if exported.subject.stateful and self._was_reset():
                runner.restart()
            inputs = arrays_of(exported.signature.batch(arguments))
            outputs = runner.advance(built.runnable.call(inputs))
            self._skip_random_numbers(number)
            tensors = [torch.from_numpy(np.array(output)) for output in outputs]
            return exporting.rebuild_result(exported.signature, arguments, tensors)
        return self.unforeseen(function, args, kwargs)

    def _was_reset(self) -> bool:
        """Whether other code wrote to the part's buffers. The export showed that to be a reset."""
        before, self._versions = self._versions, state.versions(self._part.recorder.site.module)
        return before is not None and before != self._versions

    def _skip_random_numbers(self, number: int) -> None:
        """Skip those that the part drew in PyTorch, so that the user's code gets the same ones."""
        for call in self._part.recorder.calls[number : number + 1]:
            if call.random_state is not None:
                torch.set_rng_state(call.random_state)


def run_on_runtime(
    application: Application,
    parts: Mapping[Site, Part],
    builds: Mapping[Site, Sequence[Built]],
    plan: Plan,
) -> tuple[list[Result], dict[Site, list[recording.Call]]]:
    """The result of each batch, and by part the calls that none of its programs could take."""
    with ExitStack() as stack:
        stand_ins = {}
        for site, part in parts.items():
            runners = [stack.enter_context(built.open_runner(plan)) for built in builds[site]]
            stand_ins[site] = StandIn(part, builds[site], runners, application.model)
        application.reset()
        results = [
            read_result(application.run(stand_ins, batch, _STAGE)) for batch in application.batches
        ]
    unforeseen = {
        site: [call for call in each.unforeseen.calls if not call.is_empty]
        for site, each in stand_ins.items()
    }
    return results, {site: calls for site, calls in unforeseen.items() if calls}
