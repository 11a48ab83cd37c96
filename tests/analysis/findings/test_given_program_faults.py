"""A step that the user left out of their own flow is named, and no backend is blamed for it."""

import copy
import re

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from models import Lambda, codes, finding, randn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etprof

X = randn(1, 16)
pytestmark = pytest.mark.filterwarnings("ignore:must run observer")


def converted(model, calls, **scheme):
    config = xnnpack.get_symmetric_quantization_config(**scheme)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (X,)).module(), quantizer)
    for _ in range(calls):
        prepared(X)
    return convert_pt2e(prepared)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_that_was_never_calibrated_is_told_so_and_one_call_cures_it(dynamic):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)).eval()
    with pytest.raises(etprof.EtprofError, match=r"never calibrated.*\n.*convert_pt2e"):
        etprof.profile(converted(model, 0, is_dynamic=dynamic, is_per_channel=True), X)

    skipped = etprof.profile(converted(model, 0, is_dynamic=dynamic), X, reference=model, runs=1)
    assert skipped.findings["code"][0] == "never-calibrated"
    assert "low-accuracy" not in codes(skipped)
    from_files = etprof.inspect(etrecord=skipped.artifacts.etrecord)
    assert "never-calibrated" in codes(from_files)

    cured = etprof.profile(converted(model, 1, is_dynamic=dynamic), X, reference=model, runs=1)
    assert cured.summary["sqnr_db"] > 30 and "never-calibrated" not in codes(cured)


def gain_control(m, x):
    m.Level.copy_(0.9 * m.Level + 0.1 * x.abs())
    m.total.add_(x)
    return m.out(x / m.Level + m.total)


@pytest.mark.slow
def test_state_that_the_stock_flow_drops_is_named_and_the_advised_pass_keeps_it():
    state = {"Level": torch.ones(1, 16), "total": torch.zeros(1, 16)}
    model = nn.Sequential(Lambda(gain_control, out=nn.Linear(16, 16), **state)).eval()

    def lower():
        exported = torch.export.export(copy.deepcopy(model), (X,))
        partitioners = [XnnpackPartitioner()]
        return to_edge_transform_and_lower(exported, None, partitioners, generate_etrecord=True)

    with torch.no_grad():
        stock = etprof.profile(lower().to_executorch(), X, reference=model, runs=1)
    assert list(stock.findings.query("severity == 'error'")["code"]) == ["lost-state"]
    found = finding(stock, "lost-state")
    assert "of '0.Level', which" in found["message"]

    names = {
        each.__name__: each for each in (ExecutorchBackendConfig, InitializedMutableBufferPass)
    }
    call = re.search(r"to_executorch\(.*\)", found["fix"])[0]
    with torch.no_grad():
        program = eval(f"lower().{call}", names | {"lower": lower})
    cured = etprof.profile(program, X, reference=model, runs=1)
    assert cured.summary["sqnr_db"] > 100 and "lost-state" not in codes(cured)
