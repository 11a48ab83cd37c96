"""Thread counts and input sizes, with handmade times."""

import math
from dataclasses import replace

import handmade
import numpy as np
import pytest

import etprof
from etprof.analysis.comparison.scaling.growth import measure_sizes
from etprof.devices import hardware
from etprof.formats.folder import Artifacts
from etprof.records.measurement import INPUTS, REMOTE, THREADS, Event, Machine, Trace, Varied
from etprof.records.recipe import Recipe

STEADY = np.linspace(0.99, 1.01, 51)
NOISY = np.linspace(0.1, 1.9, 51)


def variant(times, argument, threads=1, shape=(1, 8), spread=STEADY, device=None):
    """A profile whose modules take these milliseconds, and whose runs take their sum."""
    ids = [handmade.layer_id(module) for module in times]
    events = tuple(
        Event(index, f"Kernel {index}", tuple(ms * spread), call=call)
        for index, (call, ms) in enumerate(zip(ids, times.values()))
    )
    totals = tuple(sum(times.values()) * spread)
    trace = Trace(events, totals, origin=REMOTE) if device else Trace(events, totals)
    measurement = replace(
        handmade.chain(tuple(times)),
        recipe=Recipe("fp32", "xnnpack"),
        trace=trace,
        timings={"et": totals, "torch": tuple(2 * each for each in totals)},
        environment={"cpu": "Test CPU", "threads": threads},
        input_shapes=(shape,),
        varied=Varied(argument, "one call"),
        device=device and replace(device, threads=threads),
    )
    return etprof.Profile(measurement, Artifacts())


def by_threads(times, **options):
    return etprof.Comparison(
        {f"{n} threads": variant(own, THREADS, n, **options) for n, own in times.items()}
    )


def by_size(times_at, sizes=(32, 128, 512), **options):
    return etprof.Comparison(
        {f"{n} tokens": variant(times_at(n), INPUTS, shape=(1, n), **options) for n in sizes}
    )


def block(tokens):
    return {"linear": tokens / 32, "attention": (tokens / 64) ** 2, "bias": 0.5, "view": 0.001}


def split(threads):
    return {"conv": 8 / threads, "norm": 2.0, "view": 0.001}


def finding(comparison, code):
    return comparison.findings.set_index("code").loc[code]


@pytest.mark.parametrize(
    ("run_ms", "recommended"),
    [((8, 4, 2), 4), ((8, 4, 3.95), 2), ((8, 4, 6), 2), ((8, 9, 10), 1), ((8, 7.99, 4), 4)],
)
def test_the_smallest_count_that_is_not_beaten_is_recommended(run_ms, recommended):
    comparison = by_threads({n: {"conv": ms} for n, ms in zip((1, 2, 4), run_ms)})
    assert comparison.recommended_threads == recommended
    assert comparison.table.query("recommended")["threads"].tolist() == [recommended]
    assert finding(comparison, "thread-count").message.startswith(f"Use {recommended} thread")


def test_a_gain_within_the_noise_does_not_earn_more_threads():
    times = {1: {"conv": 8.0}, 2: {"conv": 7.0}}
    assert by_threads(times).recommended_threads == 2
    noisy = by_threads(times, spread=NOISY)
    assert noisy.recommended_threads == 1
    assert "noisy" in finding(noisy, "thread-count").message
    assert noisy.scaling["speeds_up"].isna().all()


def test_layers_that_do_not_speed_up_are_named_and_tiny_ones_are_not():
    serial = finding(by_threads({n: split(n) for n in (1, 2, 4)}), "no-thread-speedup")
    assert serial.layers == ("norm:layer_norm#0",)
    assert serial.cost == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("device", [None, Machine("Cortex-A76", address="ssh://pi")])
def test_thread_counts_of_one_call_are_compared_with_each_other(device):
    comparison = by_threads({n: split(n) for n in (1, 2, 4)}, device=device)
    assert comparison.table["speedup_vs_first"].tolist() == pytest.approx([1, 10 / 6, 2.5], 1e-3)
    assert comparison.table["speedup_vs_fp32"].tolist() == [1, 1, 1]
    changes = comparison.layers.query("module == 'conv'")["delta_ms"]
    assert changes.tolist() == pytest.approx([0, -4, -6])
    assert not any("separate runs" in note or "different" in note for note in comparison.notes)


def test_thread_counts_from_different_calls_are_still_not_compared():
    other = replace(variant(split(2), THREADS, 2).measurement, varied=Varied(THREADS, "another"))
    profiles = {"a": variant(split(1), THREADS), "b": etprof.Profile(other, Artifacts())}
    comparison = etprof.Comparison(profiles)
    assert math.isnan(comparison.table["speedup_vs_first"]["b"])
    assert comparison.recommended_threads is None
    assert comparison.scaling.empty


def test_an_emulator_gives_no_recommendation_and_no_exponent():
    emulator = Machine("ranchu", address="adb://emulator-5554", emulated=True)
    assert by_threads({n: split(n) for n in (1, 2)}, device=emulator).findings.empty
    assert by_size(block, device=emulator).scaling["exponent"].isna().all()


def test_each_layer_gets_its_exponent_unless_it_is_too_short():
    exponents = by_size(block, sizes=(512, 32, 128)).scaling.set_index("module")["exponent"]
    assert exponents[["linear", "attention", "bias"]].tolist() == pytest.approx([1, 2, 0], abs=1e-9)
    assert math.isnan(exponents["view"])


@pytest.mark.parametrize(("sizes", "spread"), [((32, 64), NOISY), ((100, 120), STEADY)])
def test_noisy_times_and_close_sizes_give_no_exponent(sizes, spread):
    comparison = by_size(block, sizes, spread=spread)
    assert comparison.scaling["exponent"].isna().all()
    assert comparison.findings.empty


def test_the_layers_that_take_over_are_named():
    taking_over = finding(by_size(block), "takes-over")
    assert taking_over.layers == ("attention:conv2d#0",)
    assert "from 14% of the traced run at 32 tokens to 80% at 512 tokens" in taking_over.message


def test_no_layer_takes_over_if_all_grow_alike():
    assert by_size(lambda n: {"a": n, "b": 3 * n}).findings["code"].tolist() == ["growth"]


@pytest.mark.parametrize(
    ("small", "large", "sizes"),
    [
        ([(1, 3, 8, 8)], [(1, 3, 16, 32)], [64, 512]),
        ([(1, 8, 8), (1, 8)], [(1, 32, 32), (1, 32)], [8, 32]),  # a mask, and token ids
        ([(5,), (1, 8), (1, 9)], [(5,), (1, 32), (1, 33)], [8, 32]),
        ([(1, 8), (1, 100)], [(1, 32), (1, 110)], [108, 142]),  # unrelated lengths
    ],
)
def test_size_is_the_product_of_the_axes_that_vary(small, large, sizes):
    assert list(measure_sizes({"a": small, "b": large}).by_variant.values()) == sizes


@pytest.mark.parametrize(("allowed", "cores"), [("0-7", 8), ("0-3,6", 5), ("2", 1), ("", None)])
def test_a_devices_affinity_is_counted(allowed, cores):
    status = f"Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\nMems_allowed_list:\t0\n"
    assert hardware.read_affinity(status) == cores


@pytest.mark.parametrize("argument", [THREADS, INPUTS])
def test_every_view_shows_the_scaling_after_saving_and_loading(argument, tmp_path):
    made = by_size(block) if argument == INPUTS else by_threads({n: split(n) for n in (1, 2, 4)})
    loaded = etprof.load(made.save(tmp_path / "saved.json"))
    assert loaded.scaling.equals(made.scaling)
    assert loaded.findings.equals(made.findings)

    figure = loaded.plot.scaling()
    assert len(figure.axes) == 2
    heights = np.array(figure.axes[0].lines[0].get_ydata())
    times = 10**heights if argument == INPUTS else heights
    assert times == pytest.approx(made.table["et_ms"].to_numpy())

    opening = made.findings["message"][0][:20]
    page = loaded.to_html(tmp_path / "report.html").read_text()
    assert all(opening in view for view in (page, repr(loaded), loaded.to_markdown()))
    assert 'id="scaling-table"' in page
    *_, bar, pages = loaded.explore().children
    next(button for button in bar.children if button.description == "Scaling").click()
    assert "Share, " in pages.children[-1].value
