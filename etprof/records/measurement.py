"""Everything that was measured of one program. All tables are computed from it."""

import math
from dataclasses import dataclass, field

from etprof.records.goal import Goal
from etprof.records.graph import Call, Links, Shape
from etprof.records.program import Instruction, Method, Program
from etprof.records.recipe import Recipe

Samples = tuple[float, ...]  # one value per run; NaN for a run that has none
Fact = bool | int | float | str | None

# Where times come from: this machine; a device that etprof ran the program on; a dump that was
# made elsewhere; or a backend's compiler.
HOST, REMOTE, DEVICE, ESTIMATE = "host", "remote", "device", "estimate"
# The arguments that errors can be measured on.
EXAMPLE, CALIBRATION, SAMPLES = "example", "calibration", "samples"
THREADS, INPUTS = "threads", "inputs"  # the arguments of `compare` that one program is varied by
STARTING_POINT = "starting point"  # the `change` of a search's first trial
# The notes that `errors=False` leaves on a profile, and on a phase of a language model.
NO_ERRORS = "No error was measured, as asked."
NO_LAYER_ERRORS = "No per-layer error was measured, as asked."


@dataclass(frozen=True)
class Machine:
    """What ran a program, or what an estimate is for."""

    processor: str  # the CPU or the NPU
    threads: int | None = None  # the number that the runtime was given
    address: str = ""  # as given in `device=`; empty for this machine
    system: str = ""  # as in "Linux aarch64"
    cores: int | None = None
    runtime: str = ""  # on a device: "executorch" and its version, or "executor_runner"
    emulated: bool = False  # if so, its times say nothing about the real processor


@dataclass(frozen=True)
class Event:
    """One profiling event, with its duration in every run."""

    instruction: int
    name: str
    durations: Samples
    start: float = math.nan  # the median start time, counted from the start of the run
    call: str = ""  # set by a backend that estimates times, since it knows the layer
    overhead: str = ""  # set in place of `call` if lowering added this work
    details: dict[str, float | str] = field(default_factory=dict)  # columns of the kernel table


@dataclass(frozen=True)
class Trace:
    """The timed runs of an ETDump, or a backend's estimate in the same form."""

    events: tuple[Event, ...]
    totals: Samples
    unit: str = "ms"  # or "cycles"
    origin: str = HOST
    clock_hz: float | None = None
    load: float = math.nan
    name: str = ""  # the name of the dump, or of the tool that made the estimate
    tick: str = "ns"  # the unit that the dump itself counts in
    machine: Machine | None = None  # None for a dump that was made elsewhere
    first_block: int = 0  # where the first of these runs is in the dump
    notes: tuple[str, ...] = ()  # how the dump was read, and which of its runs were used


@dataclass(frozen=True)
class FixedWorkload:
    """A constant benchmark, independent of the model, that is timed between the program's runs.

    Its time shows how fast the machine was at that moment. Only workloads with the same name can be
    compared.
    """

    name: str
    durations: Samples  # in milliseconds


@dataclass(frozen=True)
class EagerOp:
    """An outermost operator that the PyTorch profiler saw, in milliseconds."""

    name: str
    module: str
    call: str  # "" where the exported graph has no such call
    durations: Samples
    start: float = math.nan


@dataclass(frozen=True)
class LayerError:
    call: str
    sqnr_db: float
    max_abs_error: float
    local_sqnr_db: float = math.nan
    backend_sqnr_db: float = math.nan
    backend_steps: float = math.nan  # the RMS of the backend's error, in quantization steps
    non_finite: int = 0  # values that are NaN or infinite in the runtime alone
    has_runtime_scales: bool = False  # whether `backend_sqnr_db` used the delegate's dynamic scales


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    dtype: str
    metrics: dict[str, float]
    # For a concatenated output: the SQNR of each part, by the call that computed it.
    parts: dict[str, float] = field(default_factory=dict)
    by_sample: Samples = ()  # the SQNR of each sample alone
    in_order: bool = False  # the samples were successive calls of a model with state
    class_scores: bool = False  # whether it is known, not just presumed, to be class scores
    # For each top-k figure, how many items (such as images or sentences) it was measured on.
    items: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class QuantizedTensor:
    """An activation with a static scale, and statistics of the values that were quantized."""

    call: str  # the call that made it; "" for an input of the model
    name: str
    scale: float
    zero_point: int
    low: float  # the range that it can represent
    high: float
    levels: int
    levels_used: int
    clipped: float  # share of values outside the range
    seen_low: float
    seen_high: float
    sqnr_db: float  # the SQNR after rounding and clipping only this tensor
    unclipped_sqnr_db: float  # the same without clipping
    bulk: float  # the magnitude that all but a few channels, or a few values, stay under
    bulk_sqnr_db: float  # the SQNR of a typical channel
    histogram: tuple[int, ...]  # counts of values, in equal bins over the range
    readers: tuple[str, ...] = ()  # ids of the calls that read it
    group: int = -1  # tensors that share an observer have the same number
    joins: tuple[str, ...] = ()  # ids of the calls that force the sharing
    masked: bool = False  # whether it contains a mask, which counts in its range but not its SQNRs
    widest_channel: int | None = None  # the channel with the largest magnitude, if it has channels
    # The worst output SQNR, simulated with only this tensor quantized. Set for `uneven-channels`.
    alone_sqnr_db: float = math.nan


@dataclass(frozen=True)
class PeakTensor:
    """A tensor that is in an NPU's SRAM at the moment of peak usage."""

    call: str  # the call that made it, where that is known
    # "output", "transposed" (a copy) or "inner" for a tensor of that call; else "input" or
    # "weights".
    role: str
    bytes: int


@dataclass(frozen=True)
class Sensitivity:
    """The simulated output SQNR with only `module` quantized, and with only it left in float."""

    module: str
    alone_sqnr_db: float
    float_sqnr_db: float
    gain_db: float
    macs: float


@dataclass(frozen=True)
class RewriteCheck:
    """The result of trying a rewrite on the layer that a speed finding names."""

    frees: bool  # the delegate took the layer's work, or the layer no longer runs
    added_bytes: int = 0  # how much the model's stored weights grow, before any quantization


@dataclass(frozen=True)
class LayoutCheck:
    """The result of building and running the program with channels_last inputs."""

    speedup: float = math.nan
    failure: str = ""  # why the layout is not offered, as a clause


@dataclass(frozen=True)
class Trial:
    """One recipe that `tune` or `optimize` tried. Without `sqnr_db` it did not run."""

    keep_float: tuple[str, ...]
    float_macs_pct: float
    simulated_sqnr_db: float
    sqnr_db: float = math.nan
    et_ms: float = math.nan
    chosen: bool = False  # whether the search returned this trial
    change: str = ""  # how it differs from the last trial that was kept, in words
    pte_bytes: float = math.nan
    kept: bool = False  # whether its change is part of the result
    speedup: float = math.nan  # over the last trial that was kept, from interleaved runs
    reason: str = ""  # why it was kept or not
    recipe: Recipe | None = None  # the recipe that rebuilds this trial
    unmeasured: bool = False  # whether its runs failed for a reason unrelated to the recipe
    figures: dict[str, float] = field(default_factory=dict)  # each figure that the goal limits


@dataclass(frozen=True)
class SimulatedRecipe:
    """A recipe that a finding would offer, tried on the model without lowering it."""

    code: str  # as in `Recipe.code`
    sqnr_db: float = math.nan  # the lowest SQNR of any output, or part of one
    failure: str = ""  # why there is no SQNR, in words that follow "because"


@dataclass(frozen=True)
class Varied:
    """Marks measurements of one program whose runs were interleaved, at several settings."""

    argument: str  # `THREADS` or `INPUTS`
    group: str  # the same for all the measurements of one call


@dataclass(frozen=True)
class Measurement:
    title: str
    recipe: Recipe = field(default_factory=Recipe)
    program: Program | None = None  # the profiled method is its first
    calls: tuple[Call, ...] = ()
    links: Links = field(default_factory=Links)
    trace: Trace | None = None
    board: Trace | None = None  # times measured on a board, where `trace` is an estimate
    peak_tensors: tuple[PeakTensor, ...] = ()  # largest first
    # Times of whole untraced runs in ms, for "et", "torch" and any baselines.
    timings: dict[str, Samples] = field(default_factory=dict)
    eager: tuple[EagerOp, ...] = ()
    errors: tuple[LayerError, ...] = ()
    outputs: tuple[Output, ...] = ()
    quantization: tuple[QuantizedTensor, ...] = ()
    sensitivity: tuple[Sensitivity, ...] = ()
    trials: tuple[Trial, ...] = ()
    facts: dict[str, Fact] = field(default_factory=dict)  # further entries of the summary
    notes: tuple[str, ...] = ()
    environment: dict[str, Fact] = field(default_factory=dict)
    device: Machine | None = None  # where etprof timed the program, unless on this machine
    # For each call, a rewrite that applies to it. None if the program was built elsewhere.
    rewritable: dict[str, str] | None = None
    rewrite_checks: dict[str, RewriteCheck] = field(default_factory=dict)  # by layer
    # The layers that no recipe quantizes, each with the reason as a clause.
    unquantizable: dict[str, str] = field(default_factory=dict)
    layout_check: LayoutCheck | None = None
    error_source: str = ""  # the argument that errors were measured on, such as `SAMPLES`
    # How the program is called differently from the model, such as in float16. One sentence each.
    interface_changes: tuple[str, ...] = ()
    fixed_workload: FixedWorkload | None = None
    lost_state: tuple[str, ...] = ()  # the buffers whose initial value a given .pte lacks
    simulated_recipes: tuple[SimulatedRecipe, ...] = ()  # includes the program's own recipe
    input_shapes: tuple[Shape, ...] = ()  # the shapes of the example inputs
    varied: Varied | None = None
    goal: Goal | None = None  # what a search was asked for
    candidates: dict[str, "Measurement"] = field(default_factory=dict)  # each program that it built

    @property
    def method(self) -> Method | None:
        return self.program.methods[0] if self.program else None

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """The profiled method's instructions, or none without a .pte."""
        return self.method.instructions if self.method else ()

    def calls_by_id(self) -> dict[str, Call]:
        return {call.id: call for call in self.calls}
