"""Repair checks the layer that it blames, and offers the smallest and fastest recipe it finds."""

import pytest
from lowering.backends.subjects import needs_coreml
from models import Lambda, failure, randn
from torch import nn

import etprof
from etprof.search import culprit


@needs_coreml
def test_core_ml_names_a_pool_with_no_stride_and_keeps_only_that_portable():
    model = Lambda(
        lambda m, x: m.head(nn.functional.max_pool2d(m.stem(x).relu(), 2)),
        stem=nn.Conv2d(3, 8, 1),
        head=nn.Conv2d(8, 2, 1),
    )
    x = randn(1, 3, 16, 16)
    error = failure(model, x, backend="coreml")
    assert (error.kind, error.layer) == ("lowering", ":max_pool2d#0")
    assert error.recipe == etprof.Recipe("fp16", "coreml", keep_portable=[":max_pool2d#0"])
    assert etprof.profile(model, x, recipe=error.recipe, runs=1).summary["partitions"] == 2


@pytest.mark.parametrize("blamed", ["0:linear#0", "2:linear#0"])
def test_a_layer_that_the_error_blames_wrongly_is_neither_named_nor_changed(blamed, monkeypatch):
    from executorch.backends.xnnpack.operators.node_visitor import _node_visitor_dict

    def define_node(self, node, *others):
        raise ValueError("a bug")

    monkeypatch.setattr(_node_visitor_dict["aten.tanh.default"], "define_node", define_node)
    monkeypatch.setattr(culprit, "in_lowering", lambda *_: culprit.Culprit(blamed))
    error = failure(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), randn(2, 4))
    assert error.layer == "1:tanh#0" and error.recipe.keep_portable == ("1:tanh#0",)


def test_channels_last_on_one_channel_is_dropped_and_the_convolution_stays_delegated():
    """On portable kernels this convolution is tens of times slower, so noise cannot decide it."""
    model, x = nn.Conv2d(1, 32, 7), randn(1, 1, 96, 96)
    error = failure(model, x, recipe=etprof.Recipe(options={"channels_last": True}))
    assert error.recipe == etprof.Recipe("fp32", "xnnpack")
    assert error.recipe.code in error.advice and "channels_last" in error.advice
