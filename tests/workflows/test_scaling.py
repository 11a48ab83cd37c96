"""`compare(threads=[...])` and `compare(inputs={...})` on the real runtime."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim
from toys import device as toy

import etprof
from etprof import cli, devices
from etprof.lowering import to_executorch
from etprof.measure.time import timing_loop

TOKENS = ({1: Dim("tokens", min=4, max=64)},)
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).eval()


def lengths(*tokens):
    generator = torch.Generator().manual_seed(1)
    return {f"{n} tokens": torch.randn(1, n, 8, generator=generator) for n in tokens}


def first_linear(profile):
    return profile.layers.set_index("layer").loc["0:linear#0"]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    out = tmp_path_factory.mktemp("sized")
    with mock.patch.object(to_executorch, "write_pte", wraps=to_executorch.write_pte) as writes:
        comparison = etprof.compare(
            mlp(), dynamic_shapes=TOKENS, inputs=lengths(4, 64, 16), runs=3, out=out
        )
    assert writes.call_count == 2  # the program and its probe
    return comparison


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(timing_loop, "time_phases", lambda *_: pytest.fail("it was timed"))


def test_each_size_has_its_own_shapes_macs_errors_and_dump(sized):
    assert sized.table["input_size"].tolist() == [4, 64, 16]
    for name, tokens in sized.table["input_size"].items():
        layer = first_linear(sized[name])
        assert (layer["shape"], layer["macs"]) == ((1, tokens, 16), tokens * 8 * 16)
        assert layer["sqnr_db"] > 100
        assert layer["torch_ms"] > 0
        assert sized[name].outputs["shape"].tolist() == [(1, tokens, 4)]
        assert sized[name].summary["peak_rss_bytes"] > 0
    assert len({sized[name].artifacts.etdump for name in sized}) == 3
    assert len({sized[name].artifacts.pte for name in sized}) == 1
    exponents = sized.scaling.query("op == 'linear'")["macs_exponent"]
    assert exponents.tolist() == pytest.approx([1, 1])


def test_a_pte_is_compared_at_each_size_with_its_reference(sized):
    files = sized["4 tokens"].artifacts
    comparison = etprof.compare(
        files.pte,
        inputs=lengths(8, 32),
        etrecord=files.etrecord,
        reference=mlp(),
        dynamic_shapes=TOKENS,
        runs=3,
    )
    layers = [first_linear(comparison[name]) for name in comparison]
    assert [layer["macs"] for layer in layers] == [8 * 128, 32 * 128]
    assert all(layer["sqnr_db"] > 100 for layer in layers)


def test_the_shell_compares_a_bare_pte_at_each_size(sized, tmp_path, capsys):
    script = tmp_path / "sizes.py"
    script.write_text(
        "import torch\ndef make(): return {str(n): torch.ones(1, n, 8) for n in (5, 50)}"
    )
    pte, saved = sized["4 tokens"].artifacts.pte, tmp_path / "saved.json"
    flags = ["--inputs", f"{script}:make", "--runs", "3", "-o", str(saved)]
    assert cli.main(["compare", str(pte), *flags]) == 0
    assert "Size is the length of axis 1 of input 0" in capsys.readouterr().out
    assert etprof.load(saved).table["input_size"].tolist() == [5, 50]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((1, 65, 8), r"up to \[1, 64, 8\]"), ((1, 8, 4), "exported for"), ((1, 0, 8), "empty")],
)
def test_an_input_that_a_pte_does_not_take_is_refused(sized, no_timing, shape, cause):
    files, inputs = sized["4 tokens"].artifacts, lengths(8) | {"odd": torch.ones(shape)}
    with pytest.raises(etprof.EtprofError, match=f"'odd'.*{cause}"):
        etprof.compare(files.pte, inputs=inputs, etrecord=files.etrecord)


def test_an_input_under_the_minimum_is_refused(no_timing):
    with pytest.raises(etprof.EtprofError, match=r"'3 tokens'.*minimum of 4"):
        etprof.compare(mlp(), dynamic_shapes=TOKENS, inputs=lengths(3, 8))


def test_a_length_that_is_not_the_stated_multiple_is_refused_after_quantizing(no_timing):
    even = ({1: 2 * Dim("pairs", min=2, max=16)},)
    with pytest.raises(etprof.EtprofError, match=r"'7 tokens'.*exported for \[1, 2\*"):
        etprof.compare(mlp(), recipes=["int8"], dynamic_shapes=even, inputs=lengths(7, 8))


def test_each_sizes_error_is_that_of_its_own_input():
    """The second input is far outside the calibrated range, so it is clipped."""
    x = lengths(32)["32 tokens"]
    inputs = {"calibrated": {"input": x}, "clipped": {"input": 30 * x[:, :8]}}
    comparison = etprof.compare(
        mlp(), recipes=["int8"], dynamic_shapes={"input": TOKENS[0]}, inputs=inputs, runs=3
    )
    errors = [first_linear(comparison[name])["sqnr_db"] for name in comparison]
    assert errors[0] > 30
    assert errors[1] < 5


@needs_two_cores
def test_the_runtime_and_pytorch_both_get_each_thread_count():
    seen = set()
    model, x, before = mlp(), torch.randn(1, 4, 8), torch.get_num_threads()

    def note_threads(*_):
        seen.add((torch.get_num_threads(), torch.autograd._profiler_enabled()))

    model.register_forward_hook(note_threads)
    comparison = etprof.compare(model, x, threads=[2, 1], runs=3)
    assert list(comparison) == ["1 thread", "2 threads"]
    assert seen == {(1, False), (1, True), (2, False), (2, True)}
    assert [comparison[name].measurement.trace.machine.threads for name in comparison] == [1, 2]
    assert comparison.table["threads"].tolist() == [1, 2]
    assert comparison.table["speedup_vs_first"].notna().all()
    assert (comparison.table["sqnr_db"] > 100).all()
    assert comparison.recommended_threads in (1, 2)
    assert torch.get_num_threads() == before


def test_more_threads_than_the_affinity_allows_are_refused_before_any_work():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with pytest.raises(etprof.EtprofError, match="may use 1 core on this machine"):
            etprof.compare("no such model", threads=[1, 2])
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_devices_cores_count_and_not_this_machines(monkeypatch):
    monkeypatch.setattr(devices, "connect", toy.connect)
    monkeypatch.setattr(toy.ToyConnection, "usable_cores", lambda _: 500)
    with pytest.raises(etprof.EtprofError, match="may use 500 cores on toy://box"):
        etprof.compare("no such model", threads=[1, 501], device="toy://box")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"threads": []}, r"threads is \[\]"),
        ({"threads": [1, 1]}, "repeats"),
        ({"threads": [1, 0]}, "threads is 0"),
        ({"threads": [1], "recipes": ["fp32", "int8"]}, "one build"),
        ({"threads": [1], "inputs": lengths(4)}, "varies one thing"),
        ({"threads": [1], "torch_compile": True}, "torch.compile"),
        ({"inputs": [torch.ones(1)]}, "inputs is a list"),
        ({"inputs": {}}, "no inputs"),
        ({"inputs": lengths(4, 8), "samples": []}, "measured on that input"),
        ({"inputs": lengths(4, 8)}, "no dynamic axes"),
        ({"etrecord": "model.etrecord"}, "only for a comparison of thread counts"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(arguments, cause):
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.compare(mlp(), torch.ones(1, 4, 8), **arguments)
