"""A program for an NPU cannot be run here, so it is simulated only if it can be built again."""

import pytest
from models import computed, convnet

import etprof

NPU = "ethos-u55-128"


@pytest.mark.slow
def test_a_program_with_its_float_model_gets_its_cycles_and_errors():
    model, x = convnet()
    made = etprof.generate_etrecord(model, x, backend=NPU, calibration=[2 * x])
    profile = etprof.profile(made.pte, x, reference=model, backend=NPU, calibration=[2 * x], runs=1)
    assert profile.summary["et_cycles"] > 0 and (computed(profile)["sqnr_db"] > 15).all()

    with pytest.raises(etprof.EtprofError, match="gives another program"):
        etprof.profile(made, x, reference=model)  # without its calibration
    with pytest.raises(etprof.EtprofError, match="backend="):
        etprof.profile(made.pte, x, reference=model)
