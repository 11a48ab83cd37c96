"""A scenario is a list of phases. Each phase is some calls to one method, and gets one profile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from etprof.model.inputs import Batch


@dataclass(frozen=True)
class Phase:
    """One run of a scenario makes every phase's calls in order, and state lasts between them.

    A phase's time and trace are the sums over its calls, unless it has `to_typical_call`.
    """

    name: str  # such as "prefill". The only phase of a plain profile has the name "".
    method: str  # "" stands for the method that the `Built` describes
    calls: Sequence[Batch]
    # The calls that errors are measured on, where those are not `calls`.
    samples: Iterable[Batch] | None = None
    # For a phase that repeats one step, as decode does: a short way to a typical step, ending with
    # that step. The phase's time is then the mean of its calls, and its trace is of that one step.
    to_typical_call: Sequence[Batch] = ()

    @property
    def error_calls(self) -> Iterable[Batch]:
        return self.calls if self.samples is None else self.samples

    def suffix(self, extension: str) -> str:
        """The end of the name of a file of this phase, such as ".decode.etdp"."""
        return f".{self.name}{extension}" if self.name else extension
