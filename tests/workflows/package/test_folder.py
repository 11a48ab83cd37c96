"""What a package holds for a .pte alone, and how its folder is written."""

import shutil

import pytest
import torch
from shipped import read_contract

import etprof
from etprof import cli
from etprof.views.package import readme

HOSTILE = "a|b` <img src=x> [c](d)\n# e"


class Named(torch.nn.Module):
    def forward(self, x):
        return {HOSTILE: x.erf()}


@pytest.fixture(scope="module")
def profile():
    return etprof.profile(Named(), torch.rand(4), runs=2)


@pytest.fixture
def bare(profile):
    return etprof.inspect(pte=profile.artifacts.pte)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_bare_pte_is_packaged_from_the_shell_without_what_it_cannot_give(
    profile, tmp_path, capsys
):
    folder = tmp_path / "new" / "release"
    assert cli.main(["package", str(profile.artifacts.pte), str(folder)]) == 0
    assert set(contents(folder)) == {"model.pte", "README.md", "contract.json", "operators.yaml"}
    assert contents(folder)["model.pte"] == profile.artifacts.pte.read_bytes()
    contract, printed = read_contract(folder), capsys.readouterr().out
    assert contract["left_out"].keys() == {"test.bpte", "export.py"}
    assert all(reason in printed for reason in contract["left_out"].values())
    assert "et_ms" not in contract["measured"]["figures"]
    assert [each["provides"] for each in contract["libraries"]] == [[], ["aten::erf.out"]]


def test_a_users_names_stay_text_in_the_readme(bare, tmp_path):
    markdown_it = pytest.importorskip("markdown_it")
    text = (bare.package(tmp_path) / "README.md").read_text()
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(text)
    assert "<td><code>a|b` &lt;img src=x&gt; [c](d) # e</code></td>" in page
    assert read_contract(tmp_path)["methods"][0]["outputs"][0]["name"] == HOSTILE


@pytest.mark.parametrize("name", ["README.md", "model.pte", "contract.json", "export.py"])
def test_a_file_that_etprof_did_not_make_is_never_replaced(bare, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(etprof.EtprofError, match=f"{name} is already there"):
        bare.package(tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_an_earlier_package_is_replaced_unless_it_was_edited(bare, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = contents(bare.package(tmp_path))
    assert contents(bare.package(tmp_path)) == first and first["notes.txt"] == b"mine"
    (tmp_path / "README.md").write_text("edited")
    with pytest.raises(etprof.EtprofError, match=r"README\.md is already there"):
        bare.package(tmp_path)
    assert (tmp_path / "README.md").read_text() == "edited"


def test_an_interrupted_package_leaves_the_folder_as_it_was(bare, tmp_path, monkeypatch):
    before = contents(bare.package(tmp_path))

    def interrupt(contract):
        raise KeyboardInterrupt

    monkeypatch.setattr(readme, "render", interrupt)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            bare.package(folder)
    assert contents(tmp_path) == before


def test_a_saved_result_whose_program_is_gone_is_refused(profile, tmp_path):
    pte = shutil.copy(profile.artifacts.pte, tmp_path / "copy.pte")
    saved = etprof.inspect(pte=pte).save(tmp_path / "saved.json")
    pte.unlink()
    with pytest.raises(etprof.EtprofError, match="is missing"):
        etprof.load(saved).package(tmp_path / "release")
    assert not (tmp_path / "release").exists()
