import pytest
import torch

from etprof import EtprofError
from etprof.model import inputs

IDS, MASK = torch.ones(2, 3, dtype=torch.long), torch.zeros(2, 3)


def read(source):
    like = inputs.example((IDS,), {"use_cache": False, "mask": MASK})
    return inputs.Data("samples", source, like, ["ids", "mask", "use_cache"], dynamic=False)


@pytest.mark.parametrize(
    ("batch", "label"),
    [
        ((IDS, MASK), None),
        ([IDS, MASK, False], None),
        ((IDS, MASK, torch.tensor([7, 8])), [7, 8]),
        ({"mask": MASK, "ids": IDS.numpy()}, None),
        ({"mask": MASK, "ids": IDS, "labels": torch.tensor([7, 8])}, [7, 8]),
        (({"mask": MASK, "ids": IDS}, torch.tensor([7, 8])), [7, 8]),
    ],
)
def test_every_form_of_batch_is_arranged_like_the_example(batch, label):
    (found,) = read([batch])
    assert torch.equal(found.args[0], IDS) and list(found.kwargs) == ["use_cache", "mask"]
    assert (None if found.label is None else found.label.tolist()) == label


def test_a_larger_batch_is_cut_with_its_labels_and_the_remainder_is_counted():
    data = read([(torch.ones(5, 3, dtype=torch.long), torch.zeros(5, 3), torch.arange(5))])
    assert [batch.label.tolist() for batch in data] == [[0, 1], [2, 3]] and data.dropped == 1


def test_a_generator_is_read_once_and_loses_no_batch():
    data = read((IDS * number, MASK) for number in range(6))
    assert len(data.first(4)) == 4
    data.make_repeatable()
    assert [[int(batch.args[0][0, 0]) for batch in data] for _ in range(2)] == [list(range(6))] * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([IDS], "has 1 items"),
        ([(IDS.float(), MASK)], "torch.float32 where the example has torch.int64"),
        ([(IDS, MASK, True)], "export fixed"),
        ([(IDS[:1], MASK[:1])], "no batch is as large"),
        ("photos/", "it is a str"),
    ],
)
def test_a_batch_that_does_not_fit_is_named(source, message):
    with pytest.raises(EtprofError, match=message):
        list(read(source))


@pytest.mark.parametrize(
    ("extra", "label"),
    [
        ({"id": [1, 2]}, None),
        ({"id": [1, 2], "Label": [7, 8], "label_name": ["a", "b"]}, [7, 8]),
        ({"index": [1, 2], "y": [7, 8]}, [7, 8]),
        ({"fine_label": [7, 8]}, [7, 8]),
        ({"fine_label": [7, 8], "coarse_label": [1, 2]}, None),
    ],
)
def test_only_a_key_that_names_a_label_is_one(extra, label):
    (found,) = read([{"ids": IDS, "mask": MASK, **extra}])
    assert (None if found.label is None else found.label.tolist()) == label
