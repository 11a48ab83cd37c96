"""Thread counts on a device."""

import os

import pytest
from models import randn
from torch import nn

import etprof

CORES = len(os.sched_getaffinity(0))  # the device is this machine, through ssh


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_each_thread_count_is_timed_on_the_device(over_ssh):
    model, x = nn.Linear(64, 64).eval(), randn(8, 64)
    comparison = etprof.compare(model, x, threads=[1, 2], runs=6, device=over_ssh)
    assert [comparison[name].measurement.device.threads for name in comparison] == [1, 2]
    assert comparison.table["speedup_vs_first"].notna().all()
    assert comparison.table["speedup"].isna().all()
    assert (comparison.table["sqnr_db"] > 100).all()
    assert not any("separate runs" in note for note in comparison.notes)


def test_more_threads_than_the_device_has_cores_are_refused(over_ssh):
    with pytest.raises(etprof.EtprofError, match=rf"may use {CORES} cores? on ssh://board"):
        etprof.compare(nn.Linear(4, 4), randn(1, 4), threads=[1, CORES + 1], device=over_ssh)
