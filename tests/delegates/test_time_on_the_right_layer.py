"""Models in which one layer does far more work than the rest, so that its kernel is known."""

import os
from dataclasses import replace
from pathlib import Path

import branching
import pytest
import torch
from models import Lambda, randn
from torch import nn
from torch.nn.utils import prune

import etprof

RECORDED = Path(__file__).parents[1] / "recorded"
# ETPROF_SEEDS=200 runs that many random models in place of the quick few.
SEEDS = range(int(os.environ.get("ETPROF_SEEDS", 0))) or (1, 2, 7)


def timed(model, inputs, recipe="fp32", **options):
    files = etprof.generate_etrecord(model, inputs, recipe=recipe, **options)
    return etprof.inspect(etprof.generate_etdump(files, inputs, runs=9), files.etrecord, files.pte)


def slowest(profile):
    """The layer that was given the slowest kernel."""
    return profile.kernels.loc[profile.kernels["et_ms"].idxmax(), "layer"]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_other_layer_gets_the_time_of_a_planted_heavy_one(seed):
    model, inputs, recipe = branching.case(seed)
    try:
        profile = timed(model, inputs, recipe)
    except etprof.EtprofError as error:
        if error.stage != "Lowering":
            raise
        pytest.skip(f"ExecuTorch cannot lower it: {error.cause}")
    assert slowest(profile).startswith((f"{model.heavy}:", "(unmatched)"))


@pytest.fixture(scope="module")
def overtaken():
    """With no fp16 resize kernel, XNNPACK runs `small` before `big`."""

    def forward(m, coarse, fine):
        resized = nn.functional.interpolate(m.top(coarse), scale_factor=2, mode="bilinear")
        return m.big(resized) + m.small(fine)

    model = Lambda(
        forward,
        top=nn.Conv2d(8, 128, 3, padding=1),
        big=nn.Conv2d(128, 64, 5, padding=2),
        small=nn.Conv2d(8, 64, 3, padding=1),
    )
    return timed(model, (randn(1, 8, 16, 16), randn(1, 8, 32, 32)), "fp16")


def test_a_branch_that_is_overtaken_in_fp16_keeps_its_time(overtaken):
    assert slowest(overtaken) == "big:conv2d#0"
    assert "unmatched" not in set(overtaken.layers["kind"])


def test_a_reordering_that_cannot_be_followed_leaves_the_branches_unmatched(overtaken):
    """A result saved before the graph's fp16 tensors were recorded is such a case."""
    if not overtaken.kernels["name"].str.startswith("Convert").any():
        pytest.skip("this CPU has every fp16 kernel")
    measurement = overtaken.measurement
    (call,) = measurement.method.instructions
    nodes = tuple(replace(node, half_inputs=(), half_output=None) for node in call.nodes)
    method = replace(measurement.method, instructions=(replace(call, nodes=nodes),))
    program = replace(measurement.program, methods=(method,))
    blind = etprof.Profile(replace(measurement, program=program))
    assert slowest(blind).startswith("(unmatched)")
    assert blind.layers.set_index("module").loc[["big", "small"], "et_ms"].isna().all()


def test_a_branch_that_waits_for_a_requantized_operand_keeps_its_time():
    """XNNPACK requantizes only at a zero point of 0, so the ranges are symmetric."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import MinMaxObserver

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    symmetric = replace(
        config.input_activation,
        qscheme=torch.per_tensor_symmetric,
        observer_or_fake_quant_ctr=MinMaxObserver,
    )
    config = replace(config, input_activation=symmetric, output_activation=symmetric)
    model = Lambda(
        lambda m, x: (m.big(torch.bmm(x, m.value(x))), m.small(x)),
        value=nn.Linear(256, 256),
        big=nn.Linear(256, 256),
        small=nn.Linear(256, 2),
    )
    profile = timed(model, (randn(1, 256, 256),), xnnpack.XNNPACKQuantizer().set_global(config))
    times = profile.layers.set_index("module")["et_ms"]
    assert times["big"] > 3 * times["small"]


@pytest.mark.parametrize("computed", ["normed", "pruned"])
def test_a_layer_that_computes_its_weight_has_its_own_time_and_error(computed):
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4)).eval()
    if computed == "normed":
        nn.utils.weight_norm(model[0])
    else:
        prune.l1_unstructured(model[0], "weight", 0.5)
    profile = etprof.profile(model, randn(32, 512), runs=9)
    layers = profile.layers[profile.layers["kind"] == "layer"]
    assert profile.kernels["layer"].tolist() == ["0:linear#0", "2:linear#0"]
    assert layers["fused"].tolist() == [("1:relu#0",), ()]
    assert layers["sqnr_db"].notna().all()
    # XNNPACK's lowering takes a pruned layer's mask for its weight. The next layer is sound.
    blamed = profile.findings.loc[profile.findings["code"] == "backend-mismatch", "layer"]
    assert "2:linear#0" not in set(blamed)


def test_a_batch_norm_and_a_silu_that_the_backend_rebuilds_are_not_their_neighbours():
    model = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.SiLU()).eval()
    layers = timed(model, (randn(1, 8, 8, 8),), "fp16").kernels["layer"]
    own = layers[layers.str.contains(":")].tolist()
    assert own[:2] == ["0:batch_norm#0", "1:conv2d#0"]
    assert set(own[2:]) == {"2:silu#0"} and not layers.str.startswith("(unmatched)").any()


@pytest.mark.parametrize(
    "dump", sorted(RECORDED.glob("*/*.etdp")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_every_kernel_of_an_arm_cpu_is_a_layers_or_overhead(dump):
    profile = etprof.inspect(dump, dump.with_name("model.etrecord"), dump.with_name("model.pte"))
    assert "unmatched" not in set(profile.layers["kind"])
    if dump.parent.name.startswith("cnn"):
        matrix = profile.kernels[profile.kernels["name"].str.contains("GEMM|DWConv")]
        assert matrix["module"].tolist() == ["stem", "dw", "pw", "conv", "fc"]
