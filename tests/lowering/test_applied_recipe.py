"""A title shows what was done to the model, and a fix changes the option that did the harm."""

import pytest
import torch
from torch import nn

import etprof


def title(profile):
    return str(profile).splitlines()[0]


class Cube(nn.Module):
    def forward(self, x):
        return x**3


def test_what_changed_nothing_is_in_no_title(tmp_path):
    rewrites, options = ["multiplied-power", "pooled-mean"], {"embedding_bits": 4}
    recipe = etprof.Recipe("fp32", rewrites=rewrites, options=options)
    built = etprof.profile(Cube(), torch.randn(1, 8), recipe=recipe, runs=1, errors=False)
    loaded = etprof.load(built.save(tmp_path / "cube.json"))
    given = etprof.inspect(pte=built.artifacts.pte, etrecord=built.artifacts.etrecord)
    for profile in (built, loaded, given):
        assert title(profile).endswith(" · fp32, multiplied-power · xnnpack")
    (note,) = [note for note in built.notes if "found nothing to change" in note]
    assert "pooled-mean" in note


def lookup(width):
    """One channel in each group of 32 is large and unread, so 4 bits leave little for the rest."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, width), nn.Linear(width, 32)).eval()
    with torch.no_grad():
        model[0].weight[:, ::32] = 8
        model[1].weight[:, ::32] = 0
    return model, torch.arange(40)[None]


@pytest.mark.parametrize("base", ["fp32", "int8-dynamic"])
def test_the_fix_for_a_4_bit_embedding_widens_it(base):
    model, tokens = lookup(64)
    recipe = etprof.Recipe(base, options={"embedding_bits": 4})
    profile = etprof.profile(model, tokens, recipe=recipe, runs=1)
    assert "embedding_bits=4" in title(profile)
    advised = profile.findings.set_index("code").loc["low-accuracy", "recipe"]
    assert (advised.base, advised.options) == (base, {"embedding_bits": 8})
    cured = etprof.profile(model, tokens, recipe=advised, runs=1)
    assert cured.summary["sqnr_db"] > profile.summary["sqnr_db"] + 15


def test_a_table_that_cannot_take_4_bits_is_titled_with_the_8_that_it_got():
    recipe = etprof.Recipe("fp32", options={"embedding_bits": 4})
    profile = etprof.profile(*lookup(48), recipe=recipe, runs=1, errors=False)
    assert "embedding_bits=8" in title(profile)
