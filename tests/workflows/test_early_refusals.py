"""What cannot work is refused before the model has run even once."""

from pathlib import Path

import handmade
import pytest
from models import Lambda, randn

import etprof
from etprof.cli import main

X = randn(1, 4)
UNTOUCHED = Lambda(lambda model, x: pytest.fail("the work began"))
CALLS = {
    "profile": lambda out: etprof.profile(UNTOUCHED, X, out=out),
    "compare": lambda out: etprof.compare(UNTOUCHED, X, out=out),
    "optimize": lambda out: etprof.optimize(UNTOUCHED, X, out=out),
    "tune": lambda out: etprof.tune(UNTOUCHED, X, out=out),
    "sensitivity": lambda out: etprof.sensitivity(UNTOUCHED, X, out=out),
    "sweep": lambda out: etprof.sweep({"net": (UNTOUCHED, X)}, out=out),
    "generate_etrecord": lambda out: etprof.generate_etrecord(UNTOUCHED, X, out=out),
    "generate_etdump": lambda out: etprof.generate_etdump("unread.pte", X, out=out),
    "profile_generation": lambda out: etprof.profile_generation(UNTOUCHED, [1, 2], out=out),
}


@pytest.mark.parametrize("function", CALLS)
def test_an_unusable_out_is_refused_first(function, tmp_path):
    (tmp_path / "file").write_text("mine")
    for out in (tmp_path / "file", tmp_path / "file" / "sub", tmp_path / "new" / ("n" * 300), 3):
        with pytest.raises(etprof.EtprofError, match="Preparing the output folder"):
            CALLS[function](out)
    assert [each.name for each in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    "command", [["generate", "unread", "hello"], ["profile", "unread:make"], ["inspect", "PTE"]]
)
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("r.md", "has no such format"),
        ("mine.html", "did not make"),
        ("mine.html/r.html", "Not a directory"),
        ("folder.csv", "it is not a file"),
    ],
)
def test_an_unusable_output_is_refused_first(
    command, output, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "PTE").write_bytes(b"\0\0\0\0ET12 and never read further")
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "folder.csv").mkdir()
    assert main([*command, "-o", "r.json", "-o", output]) == 2
    assert message in capsys.readouterr().err
    assert {each.name for each in tmp_path.iterdir()} == {"PTE", "mine.html", "folder.csv"}


def test_an_output_that_fails_late_does_not_cost_the_others(tmp_path):
    saved = etprof.Profile(handmade.chain()).save(tmp_path / "p.json")
    # The first makes a folder where the second is to go.
    outputs = [f"-o{tmp_path / name}" for name in ("r.html/r.csv", "r.html", "r.csv")]
    assert main(["report", str(saved), *outputs]) == 2
    assert (tmp_path / "r.csv").exists()


@pytest.mark.parametrize("target", ["iOS15", "iOS16"])
def test_core_ml_refuses_int8_for_a_system_that_lacks_it(target):
    pytest.importorskip("coremltools")
    recipe = etprof.Recipe("int8", options={"deployment_target": target})
    with pytest.raises(etprof.EtprofError, match=f"from iOS17, so {target} cannot run int8"):
        etprof.profile(UNTOUCHED, X, recipe=recipe, backend="coreml")


STAND_INS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "git-annex pointer": "/annex/objects/SHA256E-s12345--4d7a.pte\n",
    "web page": '\n<!DOCTYPE html>\n<html class=""><head><title>model.pte at main</title>',
    "server's error message": '{"error":"Invalid username or password."}',
    "empty": "",
}


@pytest.mark.parametrize("what", STAND_INS)
def test_a_file_that_was_not_really_downloaded_is_called_what_it_is(what, tmp_path):
    file = tmp_path / "model.json"
    file.write_text(STAND_INS[what])
    pte = Path(__file__).parents[1] / "recorded" / "cnn-int8" / "model.pte"
    readers = [
        lambda: etprof.profile(file),
        lambda: etprof.profile(pte, ptd=file),
        lambda: etprof.profile(pte, ptd=[file, file]),
        lambda: etprof.profile(pte, reference=file),
        lambda: etprof.compare(file),
        lambda: etprof.generate_etdump(file),
        lambda: etprof.profile_generation(file, [1, 2]),
        lambda: etprof.inspect(etdump=file),
        lambda: etprof.inspect(etrecord=file),
        lambda: etprof.inspect(pte.with_name("sme2.etdp"), debug_buffer=file),
        lambda: etprof.load(file),
        lambda: etprof.check(file, file, max_slowdown=1),
        lambda: etprof.history(tmp_path),
    ]
    for read in readers:
        with pytest.raises(etprof.EtprofError, match=f"model.json (failed|was left out): .*{what}"):
            read()


@pytest.mark.parametrize(
    ("base", "backend", "more", "message"),
    [
        ("8da4w", "portable", {}, "no kernels for 8da4w"),
        ("8da4w", "xnnpack", {"options": {"group_size": 16}}, "multiple of 32"),
        ("8da4w", ["xnnpack", "portable"], {"options": {"group_size": 48}}, "multiple of 32"),
        ("8da4w", "xnnpack", {"options": {"group_size": 0}}, "group_size is 0"),
        ("fp32", "xnnpack", {"options": {"channels_last": "no"}}, "True or False"),
        ("fp16", "coreml", {"options": {"embedding_bits": 4}}, "from iOS18"),
        ("int8", "coreml", {"dynamic": ["head"]}, "no dynamic scales"),
        ("int8", "ethos-u55-128", {"dynamic": ["head"]}, "no dynamic scales"),
        ("int8", "ethos-u55-128", {"options": {"memory_mode": "Shared"}}, "Shared_Sram"),
        ("int8", "ethos-u55-128", {"options": {"system_config": "U55"}}, "U55_Deep_Embedded"),
    ],
)
def test_a_recipe_that_the_backend_cannot_build_is_refused_first(base, backend, more, message):
    if package := {"coreml": "coremltools", "ethos-u55-128": "ethosu.vela"}.get(str(backend)):
        pytest.importorskip(package)
    with pytest.raises(etprof.EtprofError, match=f"(?s)Choosing the recipe.*{message}"):
        etprof.profile(UNTOUCHED, X, recipe=etprof.Recipe(base, backend, **more))
