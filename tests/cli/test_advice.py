"""What the command line prints names its own flags, and survives a reader that leaves."""

import io
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import handmade
import pytest

import etprof
from etprof.cli import main

NET = """
import torch
def make():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    return torch.nn.Sequential(*layers).eval(), torch.ones(1, 8)
def data():
    return [torch.randn(1, 8) for _ in range(3)]
"""


@pytest.mark.parametrize(
    ("note", "printed"),
    [
        ("Pass samples= for more.", "Pass --samples (of etprof profile or inspect) for more."),
        ("Pass pte=, the program, to add it.", "Pass the program to add it."),
        ("So use threads=1.", "So use `etprof profile --threads 1`."),
        ("Try backend='portable'.", "Try `etprof profile --backend portable`."),
        (
            "Use recipe=etprof.Recipe('int8', keep_float=['a b', 'c)']); or etprof.tune(m, x=1).",
            "Use `etprof profile --recipe int8 --keep-float 'a b' --keep-float 'c)'`; "
            "or Python's etprof.tune.",
        ),
        ("Try options={'quantized_io': True}.", "Try `etprof profile --option quantized_io=True`."),
        ("Or keep_float=[...] for it.", "Or `etprof profile --keep-float NAME` for it."),
        ("See etprof.profile(m, (x,)) or etprof.check(", "See `etprof profile` or `etprof check`("),
        ("int8, sram_budget=20000 at x=1:dim=.", "int8, sram_budget=20000 at x=1:dim=."),
    ],
)
def test_a_report_names_the_flags_that_make_a_profile(note, printed, tmp_path, capsys):
    saved = etprof.Profile(replace(handmade.chain(), notes=(note,))).save(tmp_path / "p.json")
    assert main(["report", str(saved)]) == 0
    assert printed in " ".join(capsys.readouterr().out.split())


def test_a_refusal_names_the_flag(tmp_path, capsys):
    saved = str(etprof.Profile(handmade.estimated()).save(tmp_path / "p.json"))
    assert main(["check", saved, "--baseline", saved, "--max-slowdown", "1"]) == 2
    assert main(["check", saved, "--baseline", saved, "--max-size-growth", "-1"]) == 2
    errors = capsys.readouterr().err
    assert "Try: --max-cycles-growth\n" in errors
    assert "--max-size-growth is -1.0" in errors


def test_the_flags_that_advice_names_do_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    command = "profile net.py:make --recipe int8 --runs 3 --keep-float 1 --samples net.py:data"
    assert main(shlex.split(f"{command} --option channels_last=False --out out -o p.json")) == 0
    assert "Pass --calibration with real data" in " ".join(capsys.readouterr().out.split())
    profile = etprof.load("p.json")
    assert profile.recipe == etprof.Recipe("int8", "xnnpack", ["1"], {"channels_last": False})
    assert profile.outputs["samples"].tolist() == [3]

    pte = str(profile.artifacts.pte)
    assert main(["inspect", pte]) == 0
    assert "Pass --reference, the float model" in capsys.readouterr().out
    assert main(["inspect", pte, "--reference", "net.py:make", "-o", "i.json"]) == 0
    assert etprof.load("i.json").summary["sqnr_db"] > 25


def test_a_terminal_without_unicode_gets_the_rest(tmp_path, monkeypatch):
    saved = etprof.Profile(handmade.chain()).save(tmp_path / "p.json")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["report", str(saved)]) == 0
    assert b"2.00? faster" in terminal.buffer.getvalue()


def test_a_command_that_loads_the_toolchain_ends_in_silence():
    """A library such as triton reports leaks if its objects are not collected as Python exits."""
    command = [sys.executable, "-m", "etprof", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "leak" not in done.stderr


def test_a_closed_pipe_costs_neither_the_files_nor_the_exit_code(tmp_path):
    etprof.Profile(handmade.chain()).save(tmp_path / "p.json")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "etprof", "inspect", "p.json", "-o", "r.html"]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "r.html").exists()


def test_doctor_names_the_flag_that_a_phone_needs(capsys):
    assert main(["doctor", "--device", "adb"]) == 1
    assert capsys.readouterr().out.endswith("Try: pass --runner with its path\n")
