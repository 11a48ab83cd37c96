"""A pipeline's measurements, apart from the `Measurement` of each of its programs."""

from dataclasses import dataclass, field

from etprof.records.measurement import Samples

REST = "(PyTorch)"  # the row for everything that runs outside the parts
# Columns of `outputs`: for how many inputs an output's shape, or its text, differs from PyTorch's.
SHAPE_CHANGES, TEXT_CHANGES = "shape_changes", "text_changes"


@dataclass(frozen=True)
class Usage:
    """How the first input uses one program. A part has several if its calls differ in kind."""

    part: str
    calls: int
    # The runtime's milliseconds for all those calls, in each run. It is empty if every call has
    # the size of the profiled one.
    times: Samples = ()


@dataclass(frozen=True)
class Breakdown:
    usage: dict[str, Usage]  # by the name of each program, such as "head" and then "head#2"
    # PyTorch's milliseconds in each run of the first input: by part, and for `REST`.
    torch_times: dict[str, Samples]
    inputs: int  # the number of batches
    left_out: dict[str, str] = field(default_factory=dict)  # the parts that failed, each with why
    # The modules that the search for parts tried and could not export, each with why.
    passed_over: dict[str, str] = field(default_factory=dict)
    metrics: tuple[str, ...] = ()  # the names of the user's own metrics
