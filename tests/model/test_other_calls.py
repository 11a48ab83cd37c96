"""A model is refused if its graph is right only for the example's size, or for the first call."""

import pytest
import torch
from models import Lambda, randn
from torch import nn
from torch.export import Dim

import etprof
from etprof.model import export, inputs

X = randn(8, 4)


def notes_of_export(model, x=X, axes=None):
    shapes = ((axes,),) if axes else None
    with export.subject(model.eval(), inputs.example(x, None), dynamic_shapes=shapes) as subject:
        assert subject.program
        return " ".join(subject.notes)


def doubling_if(condition):
    return Lambda(lambda model, x: x * 2 if condition(x.shape[0]) else x + 1)


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        (lambda rows: rows > 4, Dim.AUTO),
        (lambda rows: rows % 2 == 0, Dim.DYNAMIC),
        (lambda rows: rows > 1, Dim.AUTO),
        (lambda rows: rows > 1, Dim("rows", min=1, max=8)),
        (lambda rows: rows > 1, Dim("rows", max=16)),
    ],
)
def test_a_branch_on_a_size_that_is_allowed_is_refused(condition, rows):
    with pytest.raises(etprof.EtprofError, match="branches on a dynamic size"):
        notes_of_export(doubling_if(condition), axes={0: rows})


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        (lambda rows: rows > 4, Dim("rows", min=5, max=16)),
        (lambda rows: rows > 4, Dim.AUTO(min=5, max=16)),
        (lambda rows: rows > 1, Dim("rows", min=2, max=8)),
        (lambda rows: rows % 2 == 0, 2 * Dim("half", max=8)),
    ],
)
def test_a_branch_that_no_allowed_size_takes_is_exported(condition, rows):
    assert not notes_of_export(doubling_if(condition), axes={0: rows})


def test_an_axis_that_export_fixed_is_named():
    model = Lambda(lambda model, x: model.lstm(x)[0], lstm=nn.LSTM(4, 4, batch_first=True))
    notes = notes_of_export(model, randn(2, 5, 4), {0: Dim.AUTO, 1: Dim.AUTO})
    assert "takes only [dynamic, 5, 4]" in notes


def centred_on_first_input(model, x):
    if model.kept is None:
        model.kept = x.mean(0)
    return x - model.kept


def summed(model, x):
    model.kept = model.kept + x
    return model.kept * 2


def averaged(model, x):
    model.kept.append(x)
    return sum(model.kept) / len(model.kept)


def counting(condition):
    def forward(model, x):
        model.kept += 1
        return x * 2 if condition(model.kept) else x + 1

    return forward


@pytest.mark.parametrize(
    ("forward", "initial", "example"),
    [
        (centred_on_first_input, None, X),
        (averaged, [], X),
        (summed, 0.0, torch.zeros(8, 4)),
        (counting(lambda calls: calls > 50), 0, X),
        (counting(lambda calls: calls % 10 == 0), 0, X),
    ],
)
def test_state_that_repeating_the_example_does_not_show_is_refused(forward, initial, example):
    with pytest.raises(etprof.EtprofError, match="changes 'kept'"):
        notes_of_export(Lambda(forward, kept=initial), example)


def test_a_count_of_calls_that_no_output_depends_on_is_exported():
    assert not notes_of_export(Lambda(counting(lambda calls: True), kept=0))


def test_a_buffer_that_is_filled_once_whatever_the_input_is_exported():
    def forward(model, x):
        if not model.is_filled:
            model.table.fill_(3)
            model.is_filled = True
        return x * model.table

    assert not notes_of_export(Lambda(forward, is_filled=False, table=torch.zeros(4)))


def test_the_example_is_called_the_largest_size_only_without_an_upper_bound():
    x = randn(1, 2, 8, 128)
    assert "is the largest" in notes_of_export(Lambda(lambda m, x: x.relu()), x, {3: Dim.AUTO})

    def bounded(model, x):
        torch._check(x.shape[3] <= 512)
        return x.relu()

    assert "is the largest" not in notes_of_export(Lambda(bounded), x, {3: Dim.AUTO})
