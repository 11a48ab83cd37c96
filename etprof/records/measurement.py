"""Everything that was measured of one program. All tables follow from it."""

import math
from dataclasses import dataclass, field

from etprof.records.graph import Call, Links, Shape
from etprof.records.program import Method, Program
from etprof.records.recipe import Recipe

Samples = tuple[float, ...]  # one value a run, NaN where that run has none
Fact = bool | int | float | str | None

# Where times come from: this machine; a device that etprof ran the program on; a dump that was
# made elsewhere; or a backend's compiler.
HOST, REMOTE, DEVICE, ESTIMATE = "host", "remote", "device", "estimate"
# The arguments that errors can be measured on.
EXAMPLE, CALIBRATION, SAMPLES = "example", "calibration", "samples"
STARTING_POINT = "starting point"  # the change of a search's first trial


@dataclass(frozen=True)
class Machine:
    """What ran a program, or what an estimate is for."""

    processor: str  # the CPU or the NPU
    threads: int | None = None  # that the runtime was given
    address: str = ""  # as given in `device=`; empty for this machine
    system: str = ""  # as in "Linux aarch64"
    cores: int | None = None
    runtime: str = ""  # on a device: "executorch" and its version, or "executor_runner"
    emulated: bool = False  # then its times are the emulator's, and say nothing of the processor


@dataclass(frozen=True)
class Event:
    """One timed span of a run, over all runs."""

    instruction: int
    name: str
    durations: Samples
    start: float = math.nan  # the median, from the start of the run
    call: str = ""  # a backend that estimates knows the layer itself
    overhead: str = ""  # or that the lowering added this work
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
    name: str = ""  # of the dump, or of what made the estimate
    tick: str = "ns"  # what the dump itself counts
    machine: Machine | None = None  # a dump that was made elsewhere does not say
    first_block: int = 0  # where the first of these runs is in the dump
    notes: tuple[str, ...] = ()  # on how the dump was read, and which of its runs these are


@dataclass(frozen=True)
class FixedWorkload:
    """Work that no edit of the model can change, timed between the program's runs.

    Its time tells how fast the machine was then. Only two of the same name can be compared.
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
    has_runtime_scales: bool = False  # `backend_sqnr_db` took dynamic scales as the delegate does


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    dtype: str
    metrics: dict[str, float]
    # If it was joined from several tensors: the SQNR of each, by the call that made it.
    parts: dict[str, float] = field(default_factory=dict)
    by_sample: Samples = ()  # the SQNR of each sample alone
    in_order: bool = False  # the samples were successive calls of a model with state
    class_scores: bool = False  # it is known to hold class scores, and not only presumed to


@dataclass(frozen=True)
class QuantizedTensor:
    """An activation with a static scale, and the values that met its quantizer."""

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
    sqnr_db: float  # of rounding and clipping this tensor alone
    unclipped_sqnr_db: float  # of rounding alone
    bulk: float  # the magnitude that all but a few channels, or a few values, stay under
    bulk_sqnr_db: float  # of the typical channel
    histogram: tuple[int, ...]  # over the range, in equal bins
    readers: tuple[str, ...] = ()  # ids of the calls that read it
    group: int = -1  # tensors that share one observer have one number
    joins: tuple[str, ...] = ()  # ids of the calls that force the sharing
    masked: bool = False  # it holds a mask, which is in its range and in none of its SQNRs
    widest_channel: int | None = None  # holds the largest magnitude; None without channels
    # The worst output's, simulated with only this tensor rounded. Set for `uneven-channels`.
    alone_sqnr_db: float = math.nan


@dataclass(frozen=True)
class PeakTensor:
    """A tensor that is in an NPU's SRAM when that is fullest."""

    call: str  # the call that made it, where that is known
    # The "output" of that call, "transposed" for it, or "inner"; the NPU's "input"; or "weights".
    role: str
    bytes: int


@dataclass(frozen=True)
class Sensitivity:
    """The simulated output SQNR with only `module` quantized, and with all but it quantized."""

    module: str
    alone_sqnr_db: float
    float_sqnr_db: float
    gain_db: float
    macs: float


@dataclass(frozen=True)
class RewriteCheck:
    """What came of trying a rewrite on the layer that a speed finding names."""

    frees: bool  # the delegate took the layer's work, or the layer no longer runs
    added_bytes: int = 0  # that the whole model then stores, before any quantization


@dataclass(frozen=True)
class Trial:
    """One recipe that `tune` or `optimize` tried. Without `sqnr_db` it did not run."""

    keep_float: tuple[str, ...]
    float_macs_pct: float
    simulated_sqnr_db: float
    sqnr_db: float = math.nan
    et_ms: float = math.nan
    chosen: bool = False  # it is the result
    change: str = ""  # in words, against the last trial that was kept
    pte_bytes: float = math.nan
    kept: bool = False  # the search went on from it
    speedup: float = math.nan  # over the last trial that was kept, timed in turns with it
    reason: str = ""  # why it was kept or not
    recipe: Recipe | None = None  # builds it again
    unmeasured: bool = False  # its runs were lost, for a reason that is not the recipe's


@dataclass(frozen=True)
class SimulatedRecipe:
    """A recipe that a finding would offer, tried on the model without lowering it."""

    code: str  # as in `Recipe.code`
    sqnr_db: float = math.nan  # of the worst output, or part of one
    failure: str = ""  # why there is no SQNR, in words that follow "because"


@dataclass(frozen=True)
class Measurement:
    title: str
    recipe: Recipe = field(default_factory=Recipe)
    program: Program | None = None  # holds the profiled method first
    calls: tuple[Call, ...] = ()
    links: Links = field(default_factory=Links)
    trace: Trace | None = None
    board: Trace | None = None  # a device's dump, beside an estimate
    peak_tensors: tuple[PeakTensor, ...] = ()  # largest first
    # Whole runs in ms, free of a tracer's cost: "et", "torch" and any baselines.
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
    # By call, a rewrite that can change it. None if the program was built elsewhere.
    rewritable: dict[str, str] | None = None
    rewrite_checks: dict[str, RewriteCheck] = field(default_factory=dict)  # by layer
    error_source: str = ""  # the argument that errors were measured on, such as `SAMPLES`
    # How the program is called differently from the model, such as in float16. One sentence each.
    interface_changes: tuple[str, ...] = ()
    fixed_workload: FixedWorkload | None = None
    lost_state: tuple[str, ...] = ()  # the buffers whose initial value a given .pte lacks
    simulated_recipes: tuple[SimulatedRecipe, ...] = ()  # the program's own recipe among them
    input_shapes: tuple[Shape, ...] = ()  # of the example's tensors

    @property
    def method(self) -> Method | None:
        return self.program.methods[0] if self.program else None
