import signal

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from etprof import EtprofError, magic


class Model:
    def forward(self, *args, **kwargs):
        raise AssertionError("the magic must not call the model")

    __call__ = forward


MODEL = Model()
NAMES = {"model": MODEL, "x": 1, "m": 2, "int8": "a variable", "photos": [3, 4, 5]}


@pytest.mark.parametrize(
    ("line", "args", "kwargs", "options"),
    [
        ("model(x, mask=m)", (1,), {"mask": 2}, {}),
        ("model.forward(*photos, **{'k': x})", (3, 4, 5), {"k": 1}, {}),
        ("--recipe int8 --threads=2 model(x)", (1,), {}, {"recipe": "int8", "threads": 2}),
        (
            "--recipe {int8} --out 'my files' model()",
            (),
            {},
            {"recipe": "a variable", "out": "my files"},
        ),
        (
            "--calibration photos[:2] --samples {[x, m]} model(x)",
            (1,),
            {},
            {"calibration": [3, 4], "samples": [1, 2]},
        ),
    ],
)
def test_a_line_becomes_the_arguments_of_profile(line, args, kwargs, options):
    assert magic.parse(line, dict(NAMES)) == (MODEL, args, kwargs, options)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "is not a call"),
        ("model", "is not a call"),
        ("model(x", "SyntaxError"),
        ("model(y)", "name 'y' is not defined"),
        ("--recipie int8 model(x)", "no flag --recipie"),
    ],
)
def test_a_bad_line_says_what_is_wrong(line, cause):
    with pytest.raises(EtprofError, match=cause):
        magic.parse(line, dict(NAMES))


def test_the_magic_returns_the_profile_of_the_call(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "etprof.workflows.profile.profile", lambda *args, **options: (args, options)
    )
    shell = InteractiveShell(
        ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False})
    )
    shell.user_ns |= NAMES
    shell.run_line_magic("load_ext", "etprof")
    result = shell.run_line_magic("etprof", "--recipe int8 model('{x} $m', mask=m)")
    assert result == ((MODEL, ("{x} $m",), {"mask": 2}), {"recipe": "int8"})


def test_help_is_printed_and_a_mistake_is_a_few_lines_until_more_is_asked_for(tmp_path, capsys):
    shell = InteractiveShell(
        ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False})
    )
    shell.run_cell("%load_ext etprof\n%etprof --help")
    assert "--calibration" in capsys.readouterr().out
    shell.run_cell("%etprof --recipie int8 model(x)")
    brief = capsys.readouterr().out
    assert "no flag --recipie" in brief and len(brief.splitlines()) <= 4
    shell.run_cell("%tb")
    assert "magic.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    "step",
    ["etprof.magic.parse", "etprof.devices.connect", "etprof.upstream.toolchain.version"],
)
def test_an_early_stop_is_two_lines(step, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(step, lambda *args: signal.raise_signal(signal.SIGINT))
    shell = InteractiveShell(
        ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False})
    )
    shell.user_ns |= NAMES
    shell.run_cell("%load_ext etprof\n%etprof model(x)")
    printed = capsys.readouterr().out.splitlines()
    assert printed == ["etprof was stopped.", "Run %tb for the whole traceback."]
