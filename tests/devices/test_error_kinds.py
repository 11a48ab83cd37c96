"""An error says what sort of failure it is, so that no code has to read its message."""

import errno
import os
import pickle
import signal
from contextlib import closing

import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.devices import local
from etprof.errors import EtprofError, Kind, cause_of, stage


def test_an_operator_with_no_kernel_is_named_in_the_error():
    with pytest.raises(EtprofError) as raised:
        etprof.profile(Lambda(lambda m, x: x.lgamma()), randn(2, 4), runs=1)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.kind, error.operator) == ("missing-kernel", "aten::lgamma.out")


def test_an_index_out_of_range_is_refused_by_the_runtime():
    artifacts = etprof.generate_etrecord(nn.Embedding(4, 2), torch.tensor([1]))
    with pytest.raises(EtprofError) as raised:
        etprof.generate_etdump(artifacts, torch.tensor([99]))
    assert raised.value.kind == "refused"


@pytest.mark.parametrize(("sent", "kind"), [("SIGABRT", "crashed"), ("SIGKILL", "killed")])
def test_a_worker_that_crashed_is_told_from_one_that_was_killed(sent, kind):
    with closing(local.launch_worker(threads=1)) as worker:
        worker.child.process.send_signal(getattr(signal, sent))
        with pytest.raises(EtprofError, match=sent) as raised:
            worker.call("Running the program", "", "run", [])
    assert raised.value.kind == kind


def test_a_full_disk_is_not_blamed_on_the_step_that_met_it():
    with pytest.raises(EtprofError) as raised, stage("Lowering", "another backend", Kind.LOWERING):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert raised.value.kind == "no-space" and "free some space" in raised.value.advice


def test_an_error_that_is_its_own_cause_is_described_once():
    error = ValueError("again")
    error.__cause__ = error
    assert cause_of(error) == "ValueError: again"
