import gc

import numpy as np
import psutil
import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof import EtprofError, devices
from etprof.delegates import programs
from etprof.devices import warm_up
from etprof.devices.local import ThisMachine
from etprof.devices.process import WorkerProcess
from etprof.devices.session import Runnable
from etprof.measure.phase import Phase
from etprof.measure.time import interleaving, pytorch_timing
from etprof.model import export
from etprof.model.inputs import Batch
from etprof.records.program import DelegateNode, Instruction, Method


def pytorch_side(subject):
    return pytorch_timing.prepare([subject], [Phase("", "", [subject.example])])


@pytest.mark.parametrize("runs", [1, 5, 17, 50, 200, 1000, interleaving.MAX_RUNS])
def test_every_timer_gets_all_its_runs(runs):
    times, _ = interleaving.take_turns(
        dict.fromkeys("ab", lambda count: [1.0] * count), runs, threads=1
    )
    assert [len(each) for each in times.values()] == [runs, runs]


@pytest.mark.parametrize("runs", [50, 200, 1000])
def test_a_slow_spell_falls_on_both_sides_alike(runs):
    clock = iter(range(2 * runs))

    def timer(count):
        return [2.0 if next(clock) < 0.1 * runs + 10 else 1.0 for _ in range(count)]

    times, _ = interleaving.take_turns({"a": timer, "b": timer}, runs, threads=1)
    assert abs(times["a"].count(2.0) - times["b"].count(2.0)) <= 5


def test_a_timer_that_fails_is_not_asked_again_and_costs_the_others_nothing():
    asked = []

    def failing(count):
        asked.append(count)
        raise EtprofError("Running", "it broke")

    times, failures = interleaving.take_turns(
        {"bad": failing, "good": lambda n: [1.0] * n}, 9, threads=1
    )
    assert (times, list(failures), asked) == ({"good": [1.0] * 9}, ["bad"], [3])


def steady(count):
    return [[[10.0]] for _ in range(count)]


def test_timing_stops_early_only_if_every_median_is_known(monkeypatch):
    def noisy_second_phase(count):
        return [[[10.0], [random.uniform(5, 15)]] for _ in range(count)]

    def runs_made(other, may_stop=True):
        timers = {"steady": steady, "other": other, "profiler": lambda count: None}
        times, _ = interleaving.take_turns(timers, 50, threads=1, may_stop=may_stop)
        return len(times["steady"]), len(times["other"])

    random = np.random.default_rng(0)
    monkeypatch.setattr(interleaving, "_SHORTEST_S", 0)
    assert runs_made(steady) == (15, 15)
    assert runs_made(noisy_second_phase) == runs_made(steady, may_stop=False) == (50, 50)
    monkeypatch.setattr(interleaving, "_SHORTEST_S", 1e9)
    assert runs_made(steady) == (50, 50)


def test_a_profile_may_stop_early_unless_runs_is_given(monkeypatch):
    monkeypatch.setattr(interleaving, "_SHORTEST_S", 0)
    monkeypatch.setattr(interleaving, "_KNOWN_SHARE", 1e9)
    monkeypatch.setattr(interleaving, "_BUDGET_MS", 1e9)
    for runs, made in ((None, 15), (50, 50)):
        profile = etprof.profile(nn.Linear(8, 8), randn(1, 8), runs=runs, errors=False)
        counts = map(len, profile.measurement.timings.values())
        assert {profile.summary["runs"], *counts} == {made}


@pytest.mark.parametrize(("ms", "runs"), [(0, 50), (40, 50), (100, 20), (400, 5), (9000, 5)])
def test_the_default_number_of_runs(ms, runs):
    assert interleaving.default_runs(ms) == runs


@pytest.mark.parametrize(("long_ms", "warm_ups"), [(1e-9, 1), (1e9, 3)])
def test_a_long_run_is_warmed_up_once_and_a_short_one_every_turn(long_ms, warm_ups, monkeypatch):
    monkeypatch.setattr(warm_up, "_LONG_RUN_MS", long_ms)
    model, x, calls = nn.Linear(8, 8), randn(1, 8), []
    with export.subject(model, Batch((x,), {})) as subject:
        model.register_forward_hook(lambda *_: calls.append(1))
        timer = pytorch_side(subject).timer
        assert [len(timer(5)) for _ in range(3)] == [5, 5, 5]
        assert len(calls) == 15 + warm_ups

        calls.clear()
        profiler = pytorch_side(subject).profilers[""]
        for _ in range(3):
            profiler.record(5)
        assert len(calls) == 6 + warm_ups
        assert {len(op.durations) for op in profiler.operators(())} == {6}


@pytest.mark.parametrize(("long_ms", "asked"), [(1e-9, [6, 5, 5]), (1e9, [6, 6, 6])])
def test_the_runtime_keeps_every_counted_run_and_no_warm_up(long_ms, asked, monkeypatch):
    def noting(worker, stage, advice, name, *arguments, **options):
        if name == "time":
            traced, _, runs, _ = arguments
            requests[traced].append(runs)
        return call(worker, stage, advice, name, *arguments, **options)

    call, requests = WorkerProcess.call, {False: [], True: []}
    monkeypatch.setattr(WorkerProcess, "call", noting)
    monkeypatch.setattr(warm_up, "_LONG_RUN_MS", long_ms)
    artifacts = etprof.generate_etrecord(nn.Linear(2, 2), randn(1, 2))
    runnable = Runnable(artifacts.pte, programs.read(artifacts.pte))
    scenario = [runnable.call([np.ones((1, 2), np.float32)])]
    with ThisMachine().open(runnable, threads=1) as session:
        for _ in range(3):
            assert len(session.time(scenario, 5)[0]) == 5
            session.trace(scenario, 5)
        (recording,) = session.collect_traces()
    assert requests == {False: asked, True: asked}
    assert len(recording.trace.totals) == 15


def test_tracing_is_free_only_where_the_events_are_known_to_be_few():
    def is_free(run_ms, *instructions):
        return interleaving.is_tracing_free(Method("forward", (), (), instructions), run_ms)

    nodes = (DelegateNode("Add", 1),) * 98
    xnnpack = Instruction("XnnpackBackend", "xnnpack", nodes)
    assert is_free(51, xnnpack) and not is_free(49, xnnpack)
    assert not is_free(1e6, xnnpack, Instruction("jump"))
    assert not is_free(1e6, Instruction("VulkanBackend", "vulkan", nodes))
    assert not is_free(1e6, Instruction("Unknown", "Unknown"))


def test_one_slow_kernel_is_timed_once_for_the_headline_and_the_layers(tmp_path):
    model, x = nn.Linear(1024, 1024), randn(1024, 1024)
    profile = etprof.profile(model, x, runs=6, errors=False)
    profile.save(tmp_path / "saved.json")
    for each in (profile, etprof.load(tmp_path / "saved.json")):
        assert each.summary["et_ms"] == np.median(each.measurement.trace.totals)
        assert each.summary["speedup"] == each.summary["torch_ms"] / each.summary["et_ms"]
        assert "untraced" not in each._repr_html_()


def test_tiny_kernels_are_timed_without_the_tracer_too():
    profile = etprof.profile(nn.Linear(2, 2), randn(1, 2), runs=6, errors=False)
    assert profile.measurement.timings["et"] != profile.measurement.trace.totals
    assert "untraced median" in profile._repr_html_()


def test_a_turns_profiler_events_do_not_wait_for_the_garbage_collector():
    def count_recordings():
        return sum(type(each) is torch.autograd.profiler.profile for each in gc.get_objects())

    with export.subject(nn.Linear(8, 8), Batch((randn(1, 8),), {})) as subject:
        profiler = pytorch_side(subject).profilers[""]
        gc.disable()
        try:
            before = count_recordings()
            for _ in range(3):
                profiler.record(5)
            assert count_recordings() == before
        finally:
            gc.enable()


def test_the_default_samples_run_on_the_program_that_was_timed(monkeypatch):
    def noting(machine, runnable, threads):
        opened.append(runnable.pte)
        return open_session(machine, runnable, threads)

    open_session, opened = ThisMachine.open, []
    monkeypatch.setattr(ThisMachine, "open", noting)
    calibration = [randn(1, 2) * scale for scale in (1, 2, 3)]
    model = nn.Linear(2, 2)
    reused = etprof.profile(model, calibration[0], recipe="int8", calibration=calibration, runs=1)
    assert opened.count(reused.artifacts.pte) == 1
    apart = etprof.profile(
        model, calibration[0], recipe="int8", calibration=calibration, samples=calibration, runs=1
    )
    assert opened.count(apart.artifacts.pte) == 2
    assert reused.outputs.equals(apart.outputs)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.linear(x),
        lambda m, x: (x, m.linear(x)),
        lambda m, x: m.linear(x.mul_(2)),
    ],
    ids=["plain", "returns-its-input", "writes-its-input"],
)
def test_the_examples_outputs_from_the_timed_runs_are_those_of_a_run_apart(forward):
    model, x = Lambda(forward, linear=nn.Linear(4, 4)), randn(2, 4)
    timed = etprof.profile(model, x, runs=3)
    apart = etprof.profile(model, x, runs=3, samples=[x])
    assert timed.outputs.equals(apart.outputs)
    assert timed.summary["sqnr_db"] > 100


def test_a_worker_that_was_launched_early_does_not_outlive_its_call():
    before = set(psutil.Process().children())
    with devices.connect(None) as connection:
        connection.expect_program(threads=1)
    assert set(psutil.Process().children()) <= before


def test_a_models_own_profiler_range_is_no_operator_and_hides_none():
    class Marked(nn.Module):
        def forward(self, x):
            with torch.profiler.record_function("activation"):
                return x.tanh()

    model, x = nn.Sequential(Marked(), nn.Sigmoid()), torch.ones(4)
    profiler = pytorch_timing.Profiler(model, lambda: lambda: model(x))
    profiler.record(5)
    found = [(op.module, op.name) for op in profiler.operators([])]
    assert found == [("0", "aten::tanh"), ("1", "aten::sigmoid")]
