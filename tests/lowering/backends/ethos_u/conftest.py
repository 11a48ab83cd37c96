import pytest
import torch
from models import Lambda, Residual, batches, randn
from torch import nn

import etprof
from etprof.upstream import toolchain


@pytest.fixture(scope="session", autouse=True)
def extra():
    if not (toolchain.version("ethos-u-vela") and toolchain.version("tosa-tools")):
        pytest.skip("the ethos-u extra is not installed")


@pytest.fixture(scope="session")
def split():
    """`cumprod` is not for the NPU, so it cuts the model in two. The larger conv comes second."""
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.late(torch.cumprod(m.gate(m.block(m.early(x))), 3)),
        early=nn.Conv2d(8, 16, 1),
        block=Residual(16),
        gate=nn.Sigmoid(),
        late=nn.Conv2d(16, 16, 7, padding=3),
    )
    return model, randn(1, 8, 16, 16)


@pytest.fixture(scope="session")
def split_profile(split, tmp_path_factory):
    """Built with a space in the output folder's name, and in the temporary folder's."""
    model, x = split
    temporary, out = tmp_path_factory.mktemp("my temp"), tmp_path_factory.mktemp("my results")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(temporary))
        patch.setattr("tempfile.tempdir", None)
        data = batches(x, 2)
        profile = etprof.profile(
            model, x, backend="ethos-u55-128", calibration=data, clock_hz=100e6, runs=1, out=out
        )
    assert not list(temporary.glob("etprof*"))
    return profile
