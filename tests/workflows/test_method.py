"""`method=` on a module."""

import copy

import pytest
import torch
from torch import nn

import etprof
from etprof import EtprofError, magic
from etprof.upstream.methods import with_forward

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(8, 4), nn.Tanh())
        self.decoder = nn.Linear(4, 8)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        return self.decoder(self.encode(x))

    def encode(self, features):
        return self.encoder(features)

    def residual(self, x):
        return x - self(x)

    def accumulate(self, x):
        self.total.add_(self.encode(x))
        return self.total * 2

    def branch(self, x):
        return x if x.sum() > 0 else -x


def run_on_runtime(pte, method, x):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte)
    assert program.method_names == {method}
    return program.load_method(method).execute([x])[0].clone()


def test_a_method_is_profiled_under_its_own_name_and_the_users_module_names():
    model = Autoencoder()
    model.register_forward_hook(lambda *_: pytest.fail("a method does not run forward's hooks"))
    attributes = dict(vars(model))
    shapes = {"features": {0: torch.export.Dim("rows", max=4)}}
    profile = etprof.profile(model, X, method="encode", dynamic_shapes=shapes, runs=2)
    assert type(model) is Autoencoder and model.training and vars(model) == attributes

    actual = run_on_runtime(profile.artifacts.pte, "encode", X[:1])
    torch.testing.assert_close(actual, model.encode(X[:1]))
    files = profile.artifacts
    again = etprof.profile(files.pte, X, etrecord=files.etrecord, reference=model, runs=2)
    for each in (profile, again):
        layers = each.layers[each.layers.module.str.startswith("encoder")]
        assert set(layers.module) == {"encoder.0", "encoder.1"}
        assert (layers.torch_ms > 0).all() and (layers.sqnr_db > 80).all()
        assert {op.module for op in each.measurement.eager} == {"encoder.0", "encoder.1"}


def test_a_method_may_call_forward():
    model = Autoencoder()
    comparison = etprof.compare(model, X, method="residual", recipes=["fp32", "int8"], runs=2)
    actual = run_on_runtime(comparison["fp32"].artifacts.pte, "residual", X)
    torch.testing.assert_close(actual, X - model(X))
    assert {"encoder.0", "decoder"} <= set(comparison["int8"].layers.module)


def test_a_method_may_keep_state():
    model = Autoencoder()
    profile = etprof.profile(model, X, method="accumulate", runs=2)
    assert profile.summary["sqnr_db"] > 80 and not model.total.any()


def test_a_copy_of_the_view_runs_its_own_weights():
    model = Autoencoder()
    copied = copy.deepcopy(with_forward(model, "encode"))
    for weight in copied.parameters():
        weight.detach().zero_()
    assert not copied(X).any() and model.encode(X).all()


@pytest.mark.slow
def test_optimize_and_a_simulated_backend_take_a_method():
    model = Autoencoder()
    best = etprof.optimize(model, X, method="encode", runs=2)
    torch.testing.assert_close(run_on_runtime(best.artifacts.pte, "encode", X), model.encode(X))
    profile = etprof.profile(model, X, method="encode", backend="cortex-m", runs=2)
    assert profile.program.methods[0].name == "encode" and profile.layers.sqnr_db.max() > 20


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("encod", r"no method 'encod'.*'encode', 'forward'"),
        ("encoder", r"get_submodule\('encoder'\)"),
        ("branch", r"test_method.py:\d+: return x if"),
    ],
)
def test_an_error_names_the_cause(method, message):
    with pytest.raises(EtprofError, match=f"(?s){message}"):
        etprof.profile(Autoencoder(), X, method=method)


def test_the_magic_takes_the_method_from_the_call():
    model = Autoencoder()
    found, _, _, options = magic.parse("model.encode(x)", {"model": model, "x": X})
    assert found is model and options == {"method": "encode"}
