import io
import subprocess
from dataclasses import replace

import handmade
import pytest
from check_runs import changed, run

import etprof
from etprof.devices.environment import describe_environment


@pytest.fixture
def history(tmp_path):
    larger = replace(run().program, bytes=90_000)
    profiles = [
        run(commit="v1"),
        run(1.4, 1.4, commit="abc123"),
        run(layers={"b": 3}, grown=True),
        changed(run(), program=larger),
        changed(run(et=3, cpu="Other"), program=larger),
    ]
    for day, profile in enumerate(profiles, 1):
        dated = changed(
            profile, environment=profile.environment | {"date": f"2026-01-0{day}T00:00:00+00:00"}
        )
        dated.save(tmp_path / f"{9 - day}.json", label=handmade.HOSTILE if day == 3 else None)
    etprof.Comparison({"npu": etprof.Profile(handmade.estimated())}).save(tmp_path / "undated.json")
    (tmp_path / "package.json").write_text("{}")
    return etprof.history(tmp_path)


def test_profiles_are_in_date_order_and_marked_where_they_moved(history):
    assert history.table["label"].tolist()[:5] == ["v1", "abc123", handmade.HOSTILE, "5", "4"]
    assert history.table["worse"].tolist() == [(), (), ("et_ms",), ("pte_bytes",), (), ()]
    assert history.table["better"].tolist() == [(), (), (), ("et_ms",), (), ()]
    assert history.table["layers"][2] == ("b:conv2d#0",)
    assert history.table["other_machine"].tolist() == [False] * 4 + [True, False]
    assert history.table["series"].nunique() == 2
    assert "worse: Time; most at b:conv2d#0" in " ".join(repr(history).split())
    assert "package.json was left out" in repr(history)


def test_the_plot_rings_each_move(history):
    figure = history.plot()
    figure.savefig(io.BytesIO())
    rings = {}
    for ax in figure.axes:
        dots = ax.collections[-1]
        hollow = dots.get_facecolors()[:, 3] == 0
        rings[ax.get_ylabel()] = dots.get_offsets()[hollow, 0].tolist()
    unmoved = {label: [] for label in ("Cycles", "SQNR (dB)", "Arena (KiB)", "SRAM (KiB)")}
    assert rings == {"Time (ms)": [2, 3], "Size (KiB)": [3], **unmoved}


def test_a_folder_without_profiles_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(etprof.EtprofError, match="Reading the history"):
            etprof.history(folder)


def test_the_environment_names_the_tag_and_says_when_files_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert describe_environment(1)["commit"] is None
    (tmp_path / "model.py").write_text("1")
    for words in (
        "init",
        "add .",
        "-c user.name=a -c user.email=a@example.com commit -m a",
        "tag v2",
    ):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)
    assert describe_environment(1)["commit"] == "v2"
    (tmp_path / "model.py").write_text("22")
    assert describe_environment(1)["commit"] == "v2-dirty"


def test_a_time_that_is_too_noisy_to_judge_reads_cannot_tell(tmp_path):
    for number, samples in enumerate([(10,) * 5, (10,) * 5, (40, 42, 60, 80, 94)]):
        changed(run(), trace=None, timings={"et": samples}).save(tmp_path / f"{number}.json")
    history = etprof.history(tmp_path)
    assert history.table["cannot_tell"].tolist() == [(), (), ("et_ms",)]
    assert history.table["worse"].tolist() == [()] * 3
    assert repr(history).count("cannot tell: Time") == 1
    history.plot().savefig(io.BytesIO())
