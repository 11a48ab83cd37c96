"""`equalize` keeps the float function for every input, and rescues int8 from a wide channel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from wide_models import outlier_blocks

import etprof
from etprof.lowering.corrections.corrected import Corrected
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.upstream import toolchain

EQUALIZED = etprof.Recipe("int8", corrections=["equalize"])
IMAGE = (2, 4, 8, 8)


class Between(nn.Module):
    """A convolution whose channel 0 is wide, then `middle`, then `reader`."""

    def __init__(self, middle, reader=None):
        super().__init__()
        self.writer, self.other = nn.Conv2d(4, 8, 1), nn.Conv2d(4, 8, 1)
        self.norm, self.depthwise = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8)
        self.middle, self.reader = middle, reader or nn.Conv2d(8, 4, 1)
        self.norm.running_mean.normal_()
        nn.init.normal_(self.norm.bias)
        self.writer.weight.data[0] *= 100

    def forward(self, x):
        return self.reader(self.middle(self, self.writer(x), x))


def equalize(model, x):
    subject = Subject(model.eval(), Batch((x,)), "model")
    return Corrected(subject, ["equalize"], [subject.example], is_text=False)


def assert_same_function(model, corrected, shape):
    """On inputs far from the calibration data, over two calls in case the model has state."""
    model, module = copy.deepcopy(model), corrected.program.module()
    for x in 50 * torch.randn(2, *shape) - 10:
        expected = model(x)
        torch.testing.assert_close(module(x), expected, rtol=0, atol=1e-5 * expected.abs().max())


COMMUTING = {
    "relu in place": (lambda m, y, x: y.relu_(), None),
    "leaky relu": (lambda m, y, x: F.leaky_relu(y), None),
    "pools": (lambda m, y, x: F.avg_pool2d(F.max_pool2d(y, 2), 2), None),
    "upsampling": (lambda m, y, x: F.interpolate(y, scale_factor=2.0, mode="bilinear"), None),
    "pads": (lambda m, y, x: F.pad(F.pad(y, (1, 1)), (1, 1, 1, 1), "reflect"), None),
    "batch norm": (lambda m, y, x: m.norm(y.relu()), None),
    "depthwise": (lambda m, y, x: m.depthwise(y.relu()).relu(), None),
    "groups": (lambda m, y, x: y.relu(), nn.Conv2d(8, 6, 3, groups=2)),
    "transposed": (lambda m, y, x: y.relu(), nn.ConvTranspose2d(8, 3, 2)),
    "cat": (lambda m, y, x: torch.cat([x, y, m.other(x)], 1), nn.Conv2d(20, 4, 1)),
    "cat of rows": (lambda m, y, x: torch.cat([y, m.other(x)], 2), None),
    "sum": (lambda m, y, x: y + m.other(x), None),
    "gate": (lambda m, y, x: m.other(x).sigmoid() * y, None),
    "chunks": (lambda m, y, x: torch.cat(y.chunk(2, 1)[::-1], 1), None),
    "flatten": (lambda m, y, x: y.flatten(1), nn.Linear(512, 3)),
    "mean": (lambda m, y, x: y.relu().mean((2, 3)), nn.Linear(8, 3)),
    "permute": (lambda m, y, x: y.permute(0, 2, 3, 1), nn.Linear(8, 3)),
}
NOT_COMMUTING = {
    "relu6": (lambda m, y, x: F.relu6(y), None),
    "gelu": (lambda m, y, x: F.gelu(y), None),
    "square": (lambda m, y, x: y * y, None),
    "offset": (lambda m, y, x: y + 1, None),
    "divisor": (lambda m, y, x: m.other(x) / y, None),
    "pad with ones": (lambda m, y, x: F.pad(y, (1, 1), value=1.0), None),
    "residual from the input": (lambda m, y, x: y + x.repeat(1, 2, 1, 1), None),
    "second reader": (lambda m, y, x: y * y.tanh().mean(), None),
    "write through a view": (lambda m, y, x: (y[:, :, 0].add_(1), y)[1], None),
    "linear over the width": (lambda m, y, x: y.relu(), nn.Linear(8, 3)),
    "pool over channels": (lambda m, y, x: F.max_pool2d(y.transpose(1, 3), 3, 1, 1), None),
    "view that mixes axes": (lambda m, y, x: y.view(1, 8, 16, 8), None),
    "shared writer": (lambda m, y, x: y * m.writer(-x).sigmoid(), None),
    "written weight": (lambda m, y, x: (m.norm.running_mean.add_(1), m.norm(y.relu()))[1], None),
}


@pytest.mark.parametrize("name", [*COMMUTING, *NOT_COMMUTING])
@torch.no_grad()
def test_a_wide_channel_is_narrowed_only_where_the_function_stays_the_same(name):
    torch.manual_seed(0)
    model = Between(*(COMMUTING | NOT_COMMUTING)[name])
    corrected = equalize(model, torch.randn(IMAGE))
    assert_same_function(model, corrected, IMAGE)
    if name in NOT_COMMUTING:
        assert "writer.weight" not in corrected.weights
    else:
        shrunk = (model.writer.weight / corrected.weights["writer.weight"])[:, 0].flatten()
        assert shrunk[0] > 3 * shrunk.median()


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 8)], ids=str)
@torch.no_grad()
def test_a_norms_own_weight_narrows_its_wide_channel(norm):
    torch.manual_seed(0)
    model = nn.Sequential(norm, nn.Linear(8, 8))
    norm.weight[0] = 100
    model[1].weight[:, 0] /= 100
    corrected = equalize(model, torch.randn(16, 8))
    assert_same_function(model, corrected, (16, 8))
    assert corrected.weights["0.weight"].max() < 3


@torch.no_grad()
def test_a_channel_that_is_small_in_a_single_row_is_not_taken_to_be_narrow():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64))
    grown = equalize(model, torch.randn(1, 64)).weights["0.bias"] / model[0].bias
    assert grown.max() < 2


def profile_blocks(gain, recipe, read=list, **options):
    model, batches = outlier_blocks(gain)
    before = copy.deepcopy(model.state_dict())
    data = {"calibration": read(batches[:24]), "samples": batches[24:]}
    profile = etprof.profile(model, batches[0], recipe=recipe, runs=1, **data, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return profile


@pytest.fixture(scope="module")
def unplanted():
    return profile_blocks(1, "int8")


@pytest.fixture(scope="module")
def equalized():
    return profile_blocks(300, EQUALIZED)


def test_int8_loses_no_more_than_without_the_wide_channel(unplanted, equalized):
    assert equalized.summary["sqnr_db"] > unplanted.summary["sqnr_db"] - 3
    assert equalized.recipe.corrections == ("equalize",)
    assert equalized.kernels["name"].tolist() == unplanted.kernels["name"].tolist()


def test_layers_keep_their_ids_and_are_compared_with_the_scaled_float_model(unplanted, equalized):
    assert equalized.layers["layer"].tolist() == unplanted.layers["layer"].tolist()
    for column in ("sqnr_db", "local_sqnr_db"):
        differences = (equalized.layers[column] - unplanted.layers[column]).dropna()
        assert len(differences) >= 6
        assert differences.abs().max() < 4
    assert equalized.quantization["clipped_pct"].max() < 1


def test_the_recipe_builds_the_same_program_again_even_from_an_iterator(equalized):
    again = profile_blocks(300, equalized.recipe, read=iter, errors=False)
    assert again.artifacts.pte.read_bytes() == equalized.artifacts.pte.read_bytes()


def test_the_finding_offers_equalize_before_float_and_predicts_its_gain(equalized):
    findings = profile_blocks(300, "int8").findings.set_index("code")
    finding = findings.loc["outlier-range"]
    assert finding["recipe"].code == EQUALIZED.code
    assert finding["expected_sqnr_db"] == pytest.approx(equalized.summary["sqnr_db"], abs=1)


def test_a_correction_with_nothing_to_change_is_left_out_with_a_note():
    recipe = etprof.Recipe("fp32", corrections=["equalize", "gptq"])
    profile = etprof.profile(nn.Linear(4, 4), torch.randn(2, 4), recipe=recipe, runs=1)
    assert profile.recipe.corrections == ()
    assert sum("found nothing to change" in note for note in profile.notes) == 2


def test_an_unknown_correction_is_refused_with_the_known_ones():
    recipe = etprof.Recipe("int8", corrections=["equalise"])
    with pytest.raises(etprof.EtprofError, match=r"(?s)no correction 'equalise'.*equalize"):
        etprof.profile(nn.Linear(4, 4), torch.randn(2, 4), recipe=recipe)


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.version("tosa-tools"), reason="no ethos-u extra")
def test_an_ethos_u_runs_the_equalized_model_as_well_as_one_without_the_wide_channel():
    npu = {"backend": "ethos-u55-128"}
    plain, equalized = profile_blocks(1, "int8", **npu), profile_blocks(300, EQUALIZED, **npu)
    assert equalized.summary["sqnr_db"] > plain.summary["sqnr_db"] - 3
    assert equalized.layers["sqnr_db"].min() > plain.layers["sqnr_db"].min() - 3
