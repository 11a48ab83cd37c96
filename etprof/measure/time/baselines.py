"""The baselines that `compare` times besides its variants, such as torch.compile."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from etprof.analysis.comparison import table
from etprof.delegates import programs
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, stage
from etprof.formats.folder import Folder
from etprof.lowering import recipes, to_executorch
from etprof.lowering.built_program import Built, Plan
from etprof.measure.time import pytorch_timing
from etprof.measure.time.interleaving import Run, Timer
from etprof.measure.time.runtime_timing import time_runs
from etprof.measure.time.timing_loop import EVERY_VARIANT, Baseline, Series
from etprof.model.export import Subject
from etprof.model.workload import arrays_of
from etprof.records.graph import Call
from etprof.records.measurement import Fact, Measurement
from etprof.records.recipe import Recipe

_TITLES = {
    table.ET_FP32: "ExecuTorch fp32",
    table.COMPILED: "torch.compile",
    table.QUANTIZED_EAGER: "PyTorch's dynamic int8",
    table.QUANTIZED_COMPILED: "PyTorch's compiled dynamic int8",
}

Facts = dict[str, Fact]
Maker = Callable[[Facts], Timer]  # builds a baseline's timer, and may add to the facts


def prepare(
    subject: Subject, builds: Mapping[str, Built], plan: Plan, torch_compile: bool, stack: ExitStack
) -> list[Baseline]:
    """Build the baselines for these builds. Their programs stay loaded until `stack` closes."""
    makers: dict[Series, Maker] = {}
    if not any(built.measurement.recipe.format.is_float32 for built in builds.values()):
        makers[Series(EVERY_VARIANT, table.ET_FP32)] = partial(_make_fp32, subject, plan, stack)
    if torch_compile:
        makers[Series(EVERY_VARIANT, table.COMPILED)] = partial(_make_compiled, subject)
    for name, built in builds.items():
        if built.measurement.recipe.format.is_dynamic_int8:
            make = partial(_make_int8, subject, built.measurement)
            makers[Series(name, table.QUANTIZED_EAGER)] = make
            if torch_compile:
                makers[Series(name, table.QUANTIZED_COMPILED)] = partial(make, compiled=True)
    return [_start(subject, series, make) for series, make in makers.items()]


def _start(subject: Subject, series: Series, make: Maker) -> Baseline:
    """Build and compile now, before any timing. If that fails, the timer raises the error."""
    facts: Facts = {}
    timer: Timer | EtprofError
    try:
        with stage("Preparing a baseline", ""):
            timer = make(facts)
            timer(1)
    except EtprofError as error:
        timer = error
        subject.reset()

    def time_or_fail(runs: int) -> list[Run] | None:
        if isinstance(timer, EtprofError):
            raise timer
        with stage("Timing a baseline", ""):
            return timer(runs)

    return Baseline(series, _TITLES[series.side], time_or_fail, facts)


def _make_fp32(subject: Subject, plan: Plan, stack: ExitStack, facts: Facts) -> Timer:
    """If no variant is fp32, build one on the default backend, only for its time and size."""
    folder = Folder()
    stack.callback(folder.discard)
    blueprint = recipes.Blueprint(subject, *recipes.resolve("fp32", None), ())
    pte, _ = to_executorch.write_program(blueprint, folder)
    runnable = Runnable(pte, programs.read(pte))
    facts[table.FP32_BYTES] = runnable.program.bytes
    session = stack.enter_context(plan.connection.open(runnable, plan.threads))
    scenario = [runnable.call(arrays_of(subject.example))]
    return lambda count: [[list(run)] for run in time_runs(session, scenario, count)]


def _make_compiled(subject: Subject, facts: Facts) -> Timer:
    return pytorch_timing.timer(subject, compile_model(subject.model))


def _make_int8(
    subject: Subject, measurement: Measurement, facts: Facts, compiled: bool = False
) -> Timer:
    model, share = quantize_linears(subject.model, measurement.recipe, measurement.calls)
    facts[table.TORCH_QUANTIZED] = share
    if not share:
        cause = "it has kernels for nn.Linear alone, and there is none to quantize"
        raise EtprofError("Quantizing", cause)
    return pytorch_timing.timer(subject, compile_model(model) if compiled else model)


def compile_model(model: Callable[..., Any]) -> Callable[..., Any]:
    """Compile the model. Falling back to eager mode raises, so it is never timed as compiled."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is turned off")
        return model(*args, **kwargs)

    # Dynamo caches by code object and limits recompilation, so each model gets a new code object.
    forward.__code__ = forward.__code__.replace()
    # With more compile threads, Inductor would start a pool of processes that outlives the call.
    return torch.compile(forward, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def quantize_linears(
    model: torch.nn.Module, recipe: Recipe, calls: Sequence[Call]
) -> tuple[torch.nn.Module, float]:
    """A copy with torchao's dynamic int8, and the percentage of the MACs that this covers."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantized_model = copy.deepcopy(model)
    modules = dict(quantized_model.named_modules(remove_duplicate=False))
    kept = {module for name, module in modules.items() if recipe.keeps(name)}
    chosen = {module for module in modules.values() if type(module) is torch.nn.Linear} - kept
    # By default torchao changes Inductor's settings and the matmul precision of the whole process.
    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(quantized_model, config, lambda module, _: module in chosen)

    counted = [call for call in calls if call.macs > 0 and call.precision]
    quantized = sum(call.macs for call in counted if modules.get(call.module) in chosen)
    return quantized_model, 100 * quantized / (sum(call.macs for call in counted) or 1)
