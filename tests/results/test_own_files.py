"""A profile's files stay its own, and what is saved comes back."""

import errno
import json
import math
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import frozen
import handmade
import numpy as np
import pytest
import torch

import etprof
from etprof.formats.folder import Folder


def profile_into(out, seed):
    """Every seed gives files of the same names and, but for the dump, of the same sizes."""
    torch.manual_seed(seed)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    return etprof.profile(model, x, recipe="int8", out=out, runs=3)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two folders, each with a saved profile `p.json` and its files in `out`."""
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    for seed, folder in enumerate(folders):
        profile_into(folder / "out", seed).save(folder / "p.json")
    return folders


def copy_of(folder, place, saved_as):
    """As "released", it has no checksums. As "undumped", it has no dump either, like an NPU's."""
    shutil.copytree(folder, place, copy_function=shutil.copy)
    document = json.loads((place / "p.json").read_text())
    entry = document["profiles"][""]
    if saved_as != "now":
        entry.pop("checksums", None)
    if saved_as == "undumped":
        del entry["files"]["etdump"]
    (place / "p.json").write_text(json.dumps(document))
    return place / "p.json"


@pytest.mark.parametrize("saved_as", ["now", "released", "undumped"])
def test_a_folder_that_was_filled_again_is_refused_and_one_that_moved_is_not(
    runs, tmp_path, saved_as
):
    saved = copy_of(runs[0], tmp_path / "copy", saved_as)
    early = etprof.load(saved)
    assert early.tensors("0")[0].shape == (2, 8)
    assert early.artifacts.pte.is_file()

    shutil.rmtree(saved.parent / "out")
    shutil.copytree(runs[1] / "out", saved.parent / "out")
    late = etprof.load(saved)
    for profile in (early, late):
        with pytest.raises(etprof.EtprofError, match="another run"):
            profile.tensors("0")
    assert late.artifacts.paths() == {}
    assert late.layers.equals(early.layers)


def test_two_runs_that_start_together_take_different_names(tmp_path):
    folders = [Folder(tmp_path, "Net") for _ in range(3)]  # none has written a file yet
    assert [each.file(".pte").name for each in folders] == ["Net.pte", "Net-2.pte", "Net-3.pte"]


RACER = """
import os, sys, time, torch, etprof
from executorch import exir

width, finish = sys.argv[1], exir.EdgeProgramManager.to_executorch

def finish_together(*args, **options):
    open(width, "w").close()
    while not (os.path.exists("4") and os.path.exists("6")):
        time.sleep(0.05)
    return finish(*args, **options)

exir.EdgeProgramManager.to_executorch = finish_together
model = torch.nn.Linear(8, int(width))
etprof.profile(model, torch.ones(1, 8), runs=3, out="out").save(f"{width}.json")
"""


@pytest.mark.slow
def test_two_processes_with_one_folder_each_have_their_own_files(tmp_path):
    """Each waits for the other once it has chosen its names, and before it has written a file."""
    commands = [[sys.executable, "-c", RACER, width] for width in ("4", "6")]
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    try:
        assert [each.wait(300) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    for width in (4, 6):
        profile = etprof.load(tmp_path / f"{width}.json")
        program = etprof.inspect(pte=profile.artifacts.pte).program
        assert program.methods[0].outputs[0].shape == profile.tensors("")[1].shape == (1, width)


def test_a_run_leaves_only_its_files(runs):
    suffixes = sorted(file.suffix for file in (runs[0] / "out").iterdir())
    assert suffixes == [".etdp", ".etrecord", ".npz", ".pte"]


def test_an_estimate_with_nothing_delegated_opens_as_released_and_when_saved_again(tmp_path):
    profile = etprof.load(frozen.FOLDER / "ethos-u-nothing-delegated.json")
    again = etprof.load(profile.save(tmp_path / "again.json"))
    assert again.summary["npu_partitions"] == 0
    assert math.isnan(again.summary["sram_peak_bytes"])
    assert "NaN" not in repr(again)


def test_numpy_numbers_and_paths_are_saved_as_plain_values(tmp_path):
    options = {"sram_budget": np.int64(9), "vela_config": Path("a.ini"), "fast": np.bool_(True)}
    measurement = replace(
        handmade.chain(),
        recipe=etprof.Recipe("int8", options=options),
        facts={"own_bytes": np.int32(7), "own_db": np.float32("inf")},
    )
    loaded = etprof.load(etprof.Profile(measurement).save(tmp_path / "p.json"))
    assert loaded.recipe.options == {"sram_budget": 9, "vela_config": "a.ini", "fast": True}
    assert (loaded.summary["own_bytes"], loaded.summary["own_db"]) == (7, math.inf)
    assert loaded.by_module(np.int64(2)).equals(loaded.by_module(2))
    assert len(loaded.plot.latency(top=np.int64(2)).axes[0].get_yticks()) == 2


def test_counts_and_clocks_may_be_numpy_numbers(runs):
    pte = etprof.load(runs[0] / "p.json").artifacts.pte
    dump = etprof.generate_etdump(pte, runs=np.int64(4), threads=np.int32(1))
    assert len(etprof.inspect(dump).measurement.trace.totals) == 4
    summary = etprof.inspect(dump, time_unit="cycles", clock_hz=np.int64(1000)).summary
    assert summary["et_ms"] == pytest.approx(summary["et_cycles"])


@pytest.mark.parametrize("export", ["save", "to_html", "to_csv", "to_chrome_trace"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_that_is_exported_again_keeps_its_mode(export, mode, tmp_path):
    write = getattr(etprof.Profile(handmade.chain()), export)
    write(tmp_path / "file").chmod(mode)
    assert stat.S_IMODE(write(tmp_path / "file").stat().st_mode) == mode


def test_a_tilde_is_a_home_folder_only_where_it_names_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("~old.json", "~runs/p.json", "~/p.json"):
        assert etprof.load(etprof.Profile(handmade.chain()).save(name)).title == "Net"
    assert (tmp_path / "~old.json").is_file()
    assert (tmp_path / "home" / "p.json").is_file()
    assert len(etprof.history("~runs").table) == 1


def test_a_full_temporary_folder_is_not_blamed_on_the_model(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryDirectory", full)  # where ExecuTorch serializes
    with pytest.raises(etprof.EtprofError, match="No space left") as failure:
        etprof.profile(torch.nn.Linear(2, 2), torch.ones(1, 2))
    assert tempfile.gettempdir() in failure.value.advice
    assert "TMPDIR" in failure.value.advice


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_named_as_one(zipped, tmp_path):
    file = tmp_path / "net.pth"
    torch.save({"weight": torch.ones(2)}, file, _use_new_zipfile_serialization=zipped)
    for call in (etprof.profile, etprof.inspect, etprof.load):
        with pytest.raises(etprof.EtprofError, match=r"(?s)PyTorch checkpoint.*nn\.Module"):
            call(file)
