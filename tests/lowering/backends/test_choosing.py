"""What `backend=` takes, and what it refuses."""

import subprocess
import sys

import pytest
from lowering.backends import subjects
from models import Lambda, computed, randn
from torch import nn
from toys.backend import ToyPartitioner

import etprof
from etprof.lowering import recipes
from etprof.upstream import toolchain


@pytest.mark.parametrize(
    ("recipe", "backend", "cause"),
    [
        ("fp32", "cortex-m", "no form for fp32"),
        (None, "cortex-m5", "no core 'cortex-m5'"),
        (etprof.Recipe(options={"sram_budget": -1}), "cortex-m", "sram_budget is -1"),
        (etprof.Recipe(keep_portable=["a"]), "cortex-m", "no delegate"),
        (None, ["vulkan", "cortex-m"], "cannot share a program"),
        (None, ["vulkan", "metal"], "no backend 'metal'"),
        (None, [ToyPartitioner], "not a list of partitioners"),
        (etprof.Recipe(options={"skip_bool_tensors": 1}), "vulkan", "skip_bool_tensors is 1"),
        pytest.param("8da4w", "coreml", "no dynamic scales", marks=subjects.needs_coreml),
        pytest.param(
            etprof.Recipe(keep_float=["a"]),
            "coreml",
            "fp16 to every layer",
            marks=subjects.needs_coreml,
        ),
    ],
)
def test_what_a_backend_cannot_do_is_refused_with_the_cause(recipe, backend, cause):
    with pytest.raises(etprof.EtprofError, match=cause):
        recipes.resolve(recipe, backend)


@pytest.mark.parametrize(
    ("backend", "advice"), [("coreml", "coremltools"), ("cortex-m", r"executorch\[ethos-u\]")]
)
def test_a_backend_says_what_to_install(backend, advice, monkeypatch):
    installed = {"executorch": "1.6.0", "torch": "2.15.0"}
    monkeypatch.setattr(toolchain, "version", installed.get)
    with pytest.raises(etprof.EtprofError, match=f'pip install "{advice}'):
        recipes.resolve(None, backend)


def test_a_list_of_names_is_saved_as_one_that_builds_again():
    recipe = recipes.resolve(None, ["vulkan", "xnnpack"])[0].named()
    kinds = [type(each).__name__ for each in recipes.resolve(recipe, None)[1].partitioners()]
    assert kinds == ["VulkanPartitioner", "XnnpackPartitioner"]


def test_an_unknown_partitioner_is_not_given_xnnpacks_quantizer():
    with pytest.raises(etprof.EtprofError, match="which quantizer suits a ToyPartitioner"):
        etprof.profile(nn.Linear(4, 4), randn(1, 4), recipe="int8", backend=[ToyPartitioner()])


def test_an_unknown_partitioner_shows_what_it_takes_without_its_runtime():
    model = Lambda(lambda m, x: x.sin().cos())
    profile = etprof.profile(model, randn(4), backend=[ToyPartitioner()], runs=1)
    assert computed(profile)["backend"].tolist() == ["ToyBackend"] * 2
    assert profile.layers["holds"][0] == (":sin#0", ":cos#0")


@pytest.mark.slow
def test_a_users_quantizer_and_partitioner_give_the_program_that_they_give_alone():
    import torch
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan
    from models import stock_program
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def quantizer():
        return vulkan.VulkanQuantizer().set_global(vulkan.get_symmetric_quantization_config())

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval(), randn(4, 32)
    own = subjects.partitioner("vulkan")
    files = etprof.generate_etrecord(model, x, recipe=quantizer(), backend=[own])
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer())
    prepared(x)
    stock = stock_program(convert_pt2e(prepared), (x,), [subjects.partitioner("vulkan")])
    assert files.pte.read_bytes() == stock.buffer


def test_the_readers_import_no_vendors_package():
    code = (
        "import sys, etprof.delegates;"
        "sys.exit(any(name in sys.modules for name in ('executorch', 'coremltools', 'torch')))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
