import subprocess
import sys
from dataclasses import replace

import handmade
import pytest

from etprof.analysis.tables import Tables
from etprof.results.profile import Profile
from etprof.views import text


def summary(measurement):
    return " ".join(text.summary(Tables(measurement)).split())


@pytest.mark.parametrize("case", handmade.CASES)
def test_it_says_where_its_times_come_from_and_never_prints_nan(case):
    measurement = handmade.CASES[case]()
    assert Tables(measurement).timing_source in summary(measurement)
    assert "nan" not in summary(measurement).split()


@pytest.mark.parametrize(
    ("et", "torch", "verdict"),
    [
        ((10, 10, 10), (20, 20, 20), "2.00× faster than PyTorch eager (20.0 ms)"),
        ((20, 20, 20), (10, 10, 10), "2.00× slower than PyTorch eager (10.0 ms)"),
        ((10, 10, 10), (10.2, 10.2, 10.2), "about the same as PyTorch"),
        ((5, 10, 30), (6, 13, 30), "vary too much"),
    ],
)
def test_the_verdict_claims_only_the_difference_that_was_measured(et, torch, verdict):
    assert verdict in summary(replace(handmade.chain(), timings={"et": et, "torch": torch}))


def test_an_estimate_is_labelled_and_has_no_speed_up():
    said = summary(handmade.estimated())
    assert "estimated at 12.5 ms (12,500 cycles)" in said
    assert "1 kernel whose time is unknown, not zero" in said
    assert not any(word in said for word in ("faster", "slower", "Speed-up", "PyTorch eager"))


def test_nan_in_the_output_is_traced_to_its_first_layer():
    assert "The first layer at −∞ dB is block.1.conv:conv2d#0" in summary(handmade.extreme())


def test_a_missed_target_is_said():
    missed = replace(handmade.tuned(), facts={"target_met": False, "min_sqnr_db": 40.0})
    assert "The target of 40.0 dB is not met" in summary(missed)


def test_a_program_that_never_ran_is_described():
    said = summary(handmade.never_run())
    assert all(
        part in said
        for part in ("float32[1, 4, 8, 8]", "XnnpackBackend ×4", "aten::layer_norm ×1", "15.0 KiB")
    )


def test_control_characters_do_not_reach_the_terminal():
    name = "a\x1b[2J\r\x9b\u202e"
    printed = text.summary(
        Tables(replace(handmade.chain((name, name + "norm"), name), notes=(name,)))
    )
    assert printed.replace("\n", "").isprintable()
    assert r"a\x1b[2J" in printed


def test_text_and_html_need_neither_matplotlib_nor_torch(tmp_path):
    Profile(handmade.chain()).save(tmp_path / "saved.json")
    code = """
import sys, etprof, etprof.cli
for output in ([], ["-o", "r.html"]):
    assert etprof.cli.main(["report", "saved.json", *output]) == 0
comparison = etprof.Comparison({"a": "saved.json", "b": "saved.json"})
repr(comparison), comparison._repr_html_(), comparison.to_markdown(), repr(etprof.history("."))
comparison.to_html("c.html")
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"matplotlib", "torch", "executorch", "ipywidgets", "IPython"} & set(loaded)
