"""The `large-arena` finding: it names the bound and the tensors, and spares ordinary models."""

import pytest
import torch
from models import Lambda, codes, finding, randn
from torch import nn

import etprof


def profile_with_bound(most):
    """The input and its mean over the channels are planned at the bound: 16 bytes a pixel."""
    model = Lambda(
        lambda m, x: m.conv(
            nn.functional.interpolate(x.mean(1, keepdim=True), size=(64, 64), mode="bilinear")
        ),
        conv=nn.Conv2d(1, 8, 3),
    )
    sizes = {axis: torch.export.Dim(f"side{axis}", min=16, max=most) for axis in (2, 3)}
    return etprof.profile(model, randn(1, 3, 64, 64), dynamic_shapes=((sizes,),), runs=1)


@pytest.fixture(scope="module")
def loose():
    return profile_with_bound(2048)


def test_a_loose_bound_is_named_with_the_example_and_the_tensors(loose, tmp_path):
    found = finding(loose, "large-arena")
    assert "up to [1, 3, 2048, 2048], where the example is [1, 3, 64, 64]" in found.message
    assert "an input (float32 up to [1, 3, 2048, 2048], 48.0 MiB)" in found.message
    assert ":mean#0 (float32 up to [1, 1, 2048, 2048], 16.0 MiB)" in found.message
    assert (found.severity, found.layer) == ("warning", ":mean#0") and "max=" in found.fix
    loaded = etprof.load(loose.save(tmp_path / "saved.json"))
    assert finding(loaded, "large-arena").message == found.message


def test_a_tighter_bound_ends_the_finding():
    assert "large-arena" not in codes(profile_with_bound(256))


def test_a_bare_program_shows_its_bound(loose):
    found = finding(etprof.inspect(pte=loose.artifacts.pte), "large-arena")
    assert "input 0 is float32 up to [1, 3, 2048, 2048]" in found.message
    assert "example" not in found.message and "max=" in found.fix


@pytest.mark.parametrize(("side", "is_reported"), [(224, False), (768, True)])
def test_a_static_arena_is_reported_only_once_it_is_large(side, is_reported):
    files = etprof.generate_etrecord(nn.Conv2d(1, 16, 1), randn(1, 1, side, side))
    profile = etprof.inspect(pte=files.pte)
    assert ("large-arena" in codes(profile)) == is_reported
    if is_reported:
        found = finding(profile, "large-arena")
        assert "float32[1, 16, 768, 768], 36.0 MiB" in found.message and "max=" not in found.fix
