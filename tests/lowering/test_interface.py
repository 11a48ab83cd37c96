"""Every view says how a program is called."""

import html
import json

import pytest
import torch
from torch.export import Dim

import etprof


class Keywords(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, scratch, pair, low=None, high=None, factor=1):
        scratch.mul_(2)
        self.total.add_(scratch)
        doubled = torch.cat([high, high]) + pair["long"]
        return {"sum": (low + 2 * high) * factor, "parts": [doubled, self.total + pair["short"]]}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    size = Dim("size", min=3, max=9)
    args = torch.rand(3), {"long": torch.rand(8), "short": torch.rand(3)}
    kwargs = {"high": torch.rand(4), "low": torch.rand(4), "factor": 2}
    shapes = {"scratch": None, "pair": {"long": {0: 2 * size}, "short": None}}
    shapes |= {"high": {0: size}, "low": {0: size}, "factor": None}
    out = tmp_path_factory.mktemp("keywords")
    return etprof.profile(
        Keywords(), args, kwargs, dynamic_shapes=shapes, runs=2, errors=False, out=out
    )


def words(result):
    return " ".join(repr(result).split())


def test_every_view_states_the_inputs_outputs_and_state(profile, tmp_path):
    expected = [
        "(0) scratch: float32[3]; (1) pair.long: float32[2*n from 6 to 18]; (2) pair.short: "
        "float32[3]; (3) high: float32[n from 3 to 9]; (4) low: float32[n from 3 to 9]; "
        "(5) factor: int 2, fixed at export.",
        "which has scratch, pair.long, pair.short, low, high and factor.",
        "(0) the updated scratch: float32[3]; (1) sum: float32[n up to 9]; (2) parts.0: "
        "float32[2*n up to 18]; (3) parts.1: float32[3].",
        "total float32[3]. It lasts from call to call",
    ]
    loaded = etprof.load(profile.save(tmp_path / "saved.json"))
    page = loaded.to_html(tmp_path / "report.html").read_text()
    for view in (words(loaded), html.unescape(loaded._repr_html_()), html.unescape(page)):
        for text in expected:
            assert text in view


def test_a_bare_pte_names_its_keywords(profile):
    text = words(etprof.inspect(pte=profile.artifacts.pte))
    assert "(2) float32[3]; (3) high: float32 up to [9]; (4) low: float32 up to [9]" in text
    # The .pte names three outputs and has four, so their positions are not certain.
    assert "(1) float32 up to [9]; (2) float32 up to [18]" in text
    assert "signature" not in text


def test_an_older_result_lists_its_keywords_without_guessing_positions(profile, tmp_path):
    path = profile.save(tmp_path / "saved.json")
    content = json.loads(path.read_text())
    measurement = content["profiles"][""]["measurement"]
    for field in ("interface", "input_names", "output_names"):
        del measurement["program"]["methods"][0][field]
    path.write_text(json.dumps(content))
    text = words(etprof.load(path))
    assert "(3) float32 up to [9];" in text
    assert "from the keywords high, low and factor" in text


def test_channels_last_is_stated_and_the_signatures_order_is_not_remarked_on():
    recipe = etprof.Recipe("fp32", options={"channels_last": True})
    model, image = torch.nn.Conv2d(3, 4, 3), torch.rand(1, 3, 8, 8)
    profile = etprof.profile(model, image, recipe=recipe, runs=2, errors=False)
    assert "(0) input: float32[1, 3, 8, 8] channels_last" in words(profile)
    assert "signature" not in words(profile)
    assert "float32[1, 3, 8, 8] channels_last" in words(etprof.inspect(pte=profile.artifacts.pte))
