"""A delegate that etprof has never heard of, with a reader of its own and without."""

import pytest
import torch
from dumps import dump_bytes, run_of
from executorch.exir import to_edge_transform_and_lower
from models import Lambda
from toys.backend import ToyPartitioner
from toys.reader import DELEGATE_ID, ToyReader

import etprof
from etprof import delegates


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    exported = torch.export.export(Lambda(lambda m, x: x.sin().cos().tanh()), (torch.ones(4),))
    partitioner = ToyPartitioner()
    edge = to_edge_transform_and_lower(exported, partitioner=[partitioner], generate_etrecord=True)
    program = edge.to_executorch()
    (folder / "pte").write_bytes(program.buffer)
    program.get_etrecord().save(folder / "etrecord")
    run = run_of((0, "toy kernel 2", 7), (0, "toy kernel 0", 20), (0, "toy kernel 1", 3))
    (folder / "etdump").write_bytes(dump_bytes([run]))
    return {name: folder / name for name in ("etdump", "etrecord", "pte")}


def test_one_entry_ties_a_new_delegates_events_to_layers(files, monkeypatch):
    monkeypatch.setitem(delegates.READERS, DELEGATE_ID, ToyReader())
    layers = etprof.inspect(**files, time_unit="ms").layers.query("kind == 'layer'")
    assert dict(zip(layers["op"], layers["et_ms"])) == {"sin": 20, "cos": 3, "tanh": 7}
    assert set(layers["backend"]) == {"toy"}


def test_without_a_reader_its_events_are_phases_of_the_partition(files):
    profile = etprof.inspect(**files, time_unit="ms")
    (row,) = profile.layers.query("kind == 'partition'").itertuples()
    assert (row.et_ms, row.backend) == (30, DELEGATE_ID)
    assert row.holds == (":sin#0", ":cos#0", ":tanh#0")
    assert profile.kernels["et_ms"].tolist() == [7, 20, 3]
