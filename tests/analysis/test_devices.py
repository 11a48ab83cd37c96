"""Times from a device are named, and are set against no other machine's."""

import math
from dataclasses import replace

import handmade
import numpy as np
import pytest

import etprof
from etprof.records.measurement import REMOTE, Machine

PI = Machine("Cortex-A76", 2, "ssh://pi@board")


def on(machine, runs=None, peak=50e6, **environment):
    """`handmade.chain()`, as measured on `machine`; None is this one."""
    measurement = handmade.chain()
    if machine:
        trace = replace(measurement.trace, origin=REMOTE, machine=machine)
        measurement = replace(measurement, trace=trace, device=machine)
    return etprof.Profile(
        replace(
            measurement,
            timings=measurement.timings | {"et": tuple(runs or [15.0] * 9)},
            environment=measurement.environment | environment,
            facts={"peak_rss_bytes": peak},
        )
    )


def test_a_comparison_subtracts_no_times_across_machines():
    phone = replace(PI, address="adb://PHONE")
    given = {"pi": on(PI), "again": on(PI, [5.0] * 9), "phone": on(phone), "here": on(None)}
    comparison = etprof.Comparison(given)
    np.testing.assert_equal(comparison.table["speedup_vs_first"].tolist(), [1, 3, np.nan, np.nan])
    assert comparison.table["speedup"].notna().tolist() == [False, False, False, True]
    subtracted = comparison.layers.dropna(subset="delta_ms")["variant"].unique()
    assert list(subtracted) == ["pi", "again"]
    text = " ".join(repr(comparison).split())
    assert "15.0 ms (adb://PHONE)" in text and "ssh://pi@board (Cortex-A76, 2 threads)" in text


@pytest.mark.parametrize("other", [None, replace(PI, address="adb"), replace(PI, threads=1)])
def test_check_holds_time_and_memory_only_against_the_same_device(other):
    for limit in ("max_slowdown", "max_rss_growth"):
        with pytest.raises(etprof.EtprofError, match="baseline"):
            etprof.check(on(PI), on(other), **{limit: 10})
    assert etprof.check(on(PI), on(other), max_size_growth=0)


def test_a_busy_host_does_not_excuse_a_slower_device():
    new = on(PI, [30.0] * 9).measurement
    new = replace(new, timings=new.timings | {"torch": (90.0,) * 3})
    result = etprof.check(etprof.Profile(new), on(PI), max_slowdown=10)
    assert not result and result.table.loc["et_ms", "change"] == pytest.approx(100)


def test_check_gates_on_real_memory():
    assert etprof.check(on(PI, peak=54e6), on(PI), max_rss_growth=10)
    assert "Peak memory" in str(
        failed := etprof.check(on(PI, peak=56e6), on(PI), max_rss_growth=10)
    )
    assert not failed


def test_history_has_a_series_for_each_device(tmp_path):
    for name, profile in {"a": on(PI), "b": on(None), "c": on(PI, [30.0] * 9)}.items():
        profile.save(tmp_path / f"{name}.json")
    table = etprof.history(tmp_path).table.set_index("file")
    assert table["series"]["a.json"] == table["series"]["c.json"] != table["series"]["b.json"]
    assert table["worse"].tolist() == [(), (), ("et_ms",)]


def test_an_emulators_times_are_labelled_and_never_judged():
    emulated = on(replace(PI, emulated=True), [10.0] * 5 + [20.0] * 4)
    for text in (repr(emulated), emulated._repr_html_(), repr(etprof.Comparison({"a": emulated}))):
        assert "emulated" in text and "measured on ssh" not in text
    assert not {"heating", "noisy-timing"} & set(emulated.findings["code"])
    assert math.isnan(etprof.Comparison({"a": emulated}).table["speedup_vs_first"].item())
    with pytest.raises(etprof.EtprofError, match="emulator"):
        etprof.check(emulated, emulated, max_slowdown=10)


SLOWING = [10.0] * 4 + [11.0] * 4 + [13.0] * 4
WARMING = {"start_celsius": 48.0, "end_celsius": 71.0}


@pytest.mark.parametrize(
    ("machine", "runs", "readings", "words"),
    [
        (PI, SLOWING, WARMING, "30% longer than the first, while the processor went from 48 °C"),
        (None, SLOWING, WARMING, "to 71 °C"),
        (PI, SLOWING, {}, "temperature could not be read"),
        (None, SLOWING, {}, None),
        (PI, SLOWING, {"start_celsius": 40.0, "end_celsius": 40.0}, None),
        (PI, [10.0] * 8 + [30.0, 10.0] * 2, WARMING, None),
        (PI, SLOWING[::-1], WARMING, None),
    ],
)
def test_heating_is_named_only_if_the_runs_stay_slow(machine, runs, readings, words):
    messages = on(machine, runs, **readings).findings.query("code == 'heating'")["message"].tolist()
    assert [words in message for message in messages] == ([True] if words else [])


def test_real_memory_leads_the_memory_view(tmp_path):
    profile = on(PI, peak=256 << 20)
    assert profile.plot.memory().get_suptitle().startswith("Peak memory 256 MiB")
    section = profile.to_html(tmp_path / "page.html").read_text().partition('id="memory"')[2]
    assert section.index("256 MiB") < section.index("Planned memory")
