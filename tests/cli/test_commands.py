import json

import pytest

import etprof
from etprof.cli import main
from etprof.upstream import toolchain


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files of `etprof profile` on a function in the working folder."""
    folder = tmp_path_factory.mktemp("cli")
    (folder / "my_net.py").write_text(
        "import torch\n"
        "def make():\n"
        "    torch.manual_seed(0)\n"
        "    return torch.nn.Sequential(torch.nn.Linear(8, 8)).eval(), (torch.ones(1, 8),)\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert (
            main(
                [
                    "profile",
                    "my_net:make",
                    "--recipe",
                    "int8",
                    "--runs",
                    "3",
                    "--out",
                    "files",
                    "-o",
                    "p.json",
                ]
            )
            == 0
        )
    return folder


def test_report_picks_the_format_by_suffix(folder, tmp_path):
    outputs = [tmp_path / name for name in ("r.html", "r.csv", "r.json")]
    assert main(["report", str(folder / "p.json"), *(f"-o{path}" for path in outputs)]) == 0
    assert "0:linear#0" in outputs[0].read_text() and "0:linear#0" in outputs[1].read_text()
    assert json.loads(outputs[2].read_text())["traceEvents"]


def test_inspect_tells_files_apart_by_content(folder, tmp_path, capsys):
    artifacts = etprof.load(folder / "p.json").artifacts
    for name, file in zip("abc", (artifacts.etrecord, artifacts.pte, artifacts.etdump)):
        (tmp_path / name).write_bytes(file.read_bytes())
    assert (
        main(["inspect", *(str(tmp_path / name) for name in "abc"), "-o", str(tmp_path / "p.json")])
        == 0
    )
    assert "int8" in capsys.readouterr().out
    assert "0:linear#0" in set(etprof.load(tmp_path / "p.json").kernels["layer"])


def test_profile_takes_a_pte_with_its_reference(folder, tmp_path):
    artifacts = etprof.load(folder / "p.json").artifacts
    options = [
        "--etrecord",
        artifacts.etrecord,
        "--reference",
        f"{folder}/my_net.py:make",
        "-o",
        tmp_path / "p.json",
    ]
    assert main(["profile", *map(str, [artifacts.pte, *options])]) == 0
    assert etprof.load(tmp_path / "p.json").layers["sqnr_db"].max() > 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "missing.json"], "does not exist"),
        (["report", "missing.json", "-o", "r.pdf"], "suffix names no format"),
        (["inspect", __file__], "not a file that etprof knows"),
        (["profile", "no_such_module:make"], "No module named"),
    ],
)
def test_a_failure_prints_its_message_alone_and_exits_with_2(arguments, message, capsys):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "Traceback" not in printed.err and not printed.out


def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("the tracer records") == 2


def test_a_wrong_pair_is_named_by_doctor_and_by_profile(monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "version", {"executorch": "1.5.1", "torch": "2.15.0"}.get)
    assert main(["doctor"]) == 1
    assert 'pip install "torch==2.14.*"' in capsys.readouterr().out
    with pytest.raises(etprof.EtprofError, match=r"1\.5\.1 needs torch 2\.14"):
        etprof.profile("model.pte")
