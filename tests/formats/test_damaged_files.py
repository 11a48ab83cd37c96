"""Each kind of file, cut and corrupted: the outcome is a result or an `EtprofError`."""

import contextlib
import json
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, randn, stock_dump, stock_program
from torch import nn

import etprof
from etprof import EtprofError
from etprof.formats import etdump, files


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a sound file of each kind, all of one program, and a folder to work in."""
    from executorch.devtools import BundledProgram
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.serialize import (
        serialize_from_bundled_program_to_flatbuffer,
    )

    folder, x = tmp_path_factory.mktemp("whole"), randn(1, 4)
    model = Lambda(lambda m, x: m.fc(x).relu().erf(), fc=nn.Linear(4, 4))
    program = stock_program(model, (x,), generate_etrecord=True)
    with (folder / "pte").open("wb") as stream:
        program.write_to_file(stream)
    program.get_etrecord().save(folder / "etrecord")
    stock_dump(folder / "pte", (x,), folder / "etdump")
    suite = MethodTestSuite("forward", [MethodTestCase([x], [model(x).detach()])])
    (folder / "bpte").write_bytes(
        serialize_from_bundled_program_to_flatbuffer(BundledProgram(program, [suite]))
    )
    etprof.profile(model, x, recipe="int8", runs=2).save(folder / "saved")
    with (folder / "pt2").open("wb") as stream:
        torch.export.save(torch.export.export(model, (x,)), stream)
    return folder


def damaged(data, content):
    """Cut short, or with a few bytes changed."""
    if data.draw(st.integers(0, 3)) == 0:
        return content[: data.draw(st.integers(0, len(content) - 1))]
    changed = bytearray(content)
    random = data.draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 4)):
        changed[random.randrange(len(changed))] = random.choice(
            [0, 1, 48, 127, 255, random.randrange(256)]
        )
    return bytes(changed)


def opened(whole, kind, path):
    if kind == "saved":
        return etprof.load(path)
    given_files = {name: whole / name for name in ("etdump", "etrecord", "pte")}
    return etprof.inspect(**given_files | {kind.replace("bpte", "pte"): path})


def use(profile):
    assert repr(profile) and profile._repr_html_()
    return profile.by_module(), profile.memory, profile.findings


@pytest.mark.parametrize("kind", ["pte", "bpte", "etdump", "etrecord", "saved"])
@given(data=st.data())
def test_reading_a_damaged_file(whole, kind, data):
    path = whole / "damaged"
    path.unlink(missing_ok=True)
    path.write_bytes(damaged(data, (whole / kind).read_bytes()))
    with contextlib.suppress(EtprofError):
        use(opened(whole, kind, path))


@given(data=st.data())
def test_reading_an_etrecord_whose_json_is_damaged(whole, data):
    with (
        zipfile.ZipFile(whole / "etrecord") as source,
        zipfile.ZipFile(whole / "rezipped", "w") as changed,
    ):
        victim = data.draw(
            st.sampled_from(
                ["edge_dialect_exported_program/forward", "debug_handle_map", "delegate_map"]
            )
        )
        for name in source.namelist():
            changed.writestr(
                name, damaged(data, source.read(name)) if name == victim else source.read(name)
            )
    with contextlib.suppress(EtprofError):
        use(opened(whole, "etrecord", whole / "rezipped"))


@pytest.mark.parametrize(("kind", "examples"), [("pte", 25), ("bpte", 10), ("pt2", 5)])
def test_running_a_damaged_program(whole, kind, examples):
    @settings(max_examples=examples)
    @given(data=st.data())
    def run(data):
        path = whole / "program"
        path.unlink(missing_ok=True)
        path.write_bytes(damaged(data, (whole / kind).read_bytes()))
        with contextlib.suppress(EtprofError):
            use(etprof.profile(path, runs=1))

    run()


@pytest.mark.parametrize("kind", ["pte", "etdump", "etrecord", "saved"])
def test_a_file_that_is_empty_or_lacks_its_last_bytes_is_refused(whole, kind, tmp_path):
    content = (whole / kind).read_bytes()
    for name, cut, message in (
        ("empty", b"", "is empty"),
        ("cut", content[:-30], "cut short|not whole JSON"),
    ):
        (tmp_path / name).write_bytes(cut)
        with pytest.raises(EtprofError, match=message):
            opened(whole, kind, tmp_path / name)


def test_limits_on_size_unpacked_size_and_events(whole, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as stream:
        stream.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(EtprofError, match="too large"):
        etprof.inspect(pte=tmp_path / "huge")
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    with pytest.raises(EtprofError, match="unpacks to"):
        etprof.inspect(etrecord=whole / "etrecord")
    monkeypatch.setattr(etdump, "MAX_EVENTS", 10)
    with pytest.raises(EtprofError, match="events, and the limit is 10"):
        etprof.inspect(whole / "etdump")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_saved_profile_opens_after_an_editor_has_saved_it(whole, encoding, tmp_path):
    text = json.dumps(json.loads((whole / "saved").read_text()), indent=2, sort_keys=True)
    (tmp_path / "edited.json").write_text(text, encoding=encoding, newline="\r\n")
    assert etprof.load(tmp_path / "edited.json").layers.equals(etprof.load(whole / "saved").layers)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "new.json").write_text('{"format": "etprof", "version": 99}')
    with pytest.raises(EtprofError, match=r"(?s)version 99.*upgrade"):
        etprof.load(tmp_path / "new.json")


def test_saving_replaces_only_etprofs_own_file(whole, tmp_path):
    profile = etprof.load(whole / "saved")
    profile.save(profile.save(tmp_path / "own.json"))
    (tmp_path / "theirs.json").write_text("{}")
    with pytest.raises(EtprofError, match="did not make"):
        profile.save(tmp_path / "theirs.json")
    assert (tmp_path / "theirs.json").read_text() == "{}" and len(list(tmp_path.iterdir())) == 2
