"""A model that does not export is told why and where, and the advice makes it export."""

import io
import re

import numpy as np
import pytest
import torch
from models import Lambda, randn
from torch import nn
from torch.export import Dim

import etprof

X = randn(2, 6, 8)
LENGTH = ({1: Dim("length", min=2, max=32)},)
THIS_FILE = r"test_export_errors\.py:\d+: "


def refusal(model, args=X, **options):
    with pytest.raises(etprof.EtprofError) as caught:
        etprof.generate_etrecord(model, args, **options)
    assert caught.value.stage == "Export"
    return caught.value


def add_through_data(m, x):
    m.state.data.add_(1)
    return x + m.state


def copy_through_data(m, x):
    y = x + m.state
    m.state.data.copy_(x[0, 0])
    return y


def assign_data(m, x):
    m.state.data = m.state + x[0, 0]
    return x + m.state


def assign_data_with_gradients_on(m, x):
    with torch.enable_grad():
        m.state.data = m.state + x[0, 0]
    return x + m.state


def assign_data_of_an_activation(m, x):
    y = x * 2
    y.data = y + m.state
    return y


def add_through_data_where_strict_export_fails(m, x):
    m.state.data.add_(1)
    io.open_code(__file__).close()
    return x + m.state


WRITES = [
    add_through_data,
    copy_through_data,
    assign_data,
    assign_data_with_gradients_on,
    assign_data_of_an_activation,
    add_through_data_where_strict_export_fails,
]


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter], ids=["buffer", "parameter"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_data_is_refused_with_its_line(write, kind):
    inner = Lambda(write, state=kind(torch.ones(8)))
    error = refusal(nn.Sequential(inner).eval())
    assert re.search(rf"`\.data`.* \(module '0', {THIS_FILE}[\w.]+\.data", error.cause)
    assert torch.equal(inner.state, torch.ones(8))


class Counter(nn.Module):
    def __init__(self, assigns):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("state", torch.ones(8))

    def forward(self, x):
        if self.assigns:
            self.state.data = self.state + x[0, 0]
        else:
            self.state.data.add_(1)
        return x + self.state


@pytest.mark.parametrize(("assigns", "strict"), [(False, True), (True, True), (True, False)])
def test_a_given_program_that_lost_a_write_is_refused_with_its_line(assigns, strict, tmp_path):
    program = torch.export.export(Counter(assigns), (X,), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    for given in (program, program.module(), tmp_path / "model.pt2"):
        assert re.search(rf"`\.data`.* \({THIS_FILE}self\.state\.data", refusal(given).cause)


def test_the_writes_that_are_advised_reach_the_program():
    from executorch.runtime import Runtime

    advice = refusal(Lambda(add_through_data, state=torch.ones(8))).advice
    writes = re.findall(r"`(self\.state\..*?)`", advice)
    source = (
        f"def forward(self, value):\n    {'; '.join(reversed(writes))}\n    return self.state * 2"
    )
    exec(source, names := {})
    files = etprof.generate_etrecord(Lambda(names["forward"], state=torch.ones(8)), X[0, 0])
    program = Runtime.get().load_program(str(files.pte))
    assert torch.equal(program.load_method("forward").execute([X[0, 1]])[-1], (X[0, 1] + 1) * 2)


def test_a_write_to_a_plain_attribute_is_refused_with_its_line():
    model = Lambda(lambda m, x: x + m.count[:1].add_(x.sum()))
    model.count = torch.zeros(2)
    error = refusal(model)
    assert (
        re.search(f"not a buffer .{THIS_FILE}", error.cause) and "register_buffer" in error.advice
    )


def accumulate(m, x):
    m.state = x.sum() if m.state is None else m.state + x.sum()
    return x + m.state


def count_calls(m, x):
    m.state += 1
    return x * m.state


@pytest.mark.parametrize(
    ("forward", "initial"),
    [
        (accumulate, None),
        (accumulate, torch.ones(8)),
        (count_calls, 0),
        (lambda m, x: x + m.state.add_(1), nn.Parameter(torch.ones(8))),
    ],
)
def test_state_outside_a_buffer_is_named(forward, initial):
    inner = Lambda(forward)
    inner.state = initial
    error = refusal(nn.Sequential(inner).eval())
    assert "changes '0.state'" in error.cause and "register_buffer" in error.advice
    assert inner.state is initial


def test_a_change_that_later_calls_do_not_depend_on_is_no_state():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(8.0)
        m.last_input = x
        return x * m.weight.clamp_(max=0.5) + m.table

    model = Lambda(forward, table=None, weight=nn.Parameter(torch.ones(8)))
    assert etprof.profile(model, X, runs=1).summary["sqnr_db"] > 100


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_of_any_length_is_named(kind):
    model = OneInput(lambda m, x: m.reader(x)[0], reader=kind(8, 8, batch_first=True))
    error = refusal(model, dynamic_shapes=LENGTH)
    assert re.search(f"the {kind.__name__} is .*module 'reader', {THIS_FILE}", error.cause)
    assert "hidden state" in error.advice and "torch.cond" not in error.advice


def test_an_lstm_that_is_called_chunk_by_chunk_takes_any_length():
    from executorch.runtime import Runtime

    lstm = nn.LSTM(8, 8, batch_first=True)
    step = Lambda(lambda m, x, h, c: m.lstm(x, (h, c)), lstm=lstm)
    state = [torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)]
    batch = Dim("batch", max=4)
    shapes = (({0: batch}, {1: batch}, {1: batch}),)
    files = etprof.generate_etrecord(step, (X[:, :2], *state), dynamic_shapes=shapes)
    program = Runtime.get().load_program(str(files.pte))
    method, outputs = program.load_method("forward"), []
    for chunk in X.split(2, dim=1):
        output, *state = (each.clone() for each in method.execute([chunk.contiguous(), *state]))
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, 1), lstm(X)[0])


def packed(m, x):
    return m.lstm(nn.utils.rnn.pack_padded_sequence(x, (x[:, 0, 0] != 0).long(), True))[1][0]


def through_numpy(m, x):
    return torch.from_numpy(np.unwrap(x.numpy()))


# A model and its dynamic shapes; what the error says; and the two once the advice is followed.
FAILURES = {
    "a branch": (
        (lambda m, x: x if x.sum() > 0 else -x, None),
        f"values in a tensor .{THIS_FILE}.*torch.where",
        (lambda m, x: torch.where(x.sum() > 0, x, -x), None),
    ),
    "numpy": ((through_numpy, None), f"NumPy .{THIS_FILE}.*torch operators", None),
    "an object": (
        (lambda m, x: (x, memoryview(b"")), None),
        "returns an object.*tuples",
        (lambda m, x: {"y": x + 1}, None),
    ),
    "a fixed size": (
        (lambda m, x: x.reshape(2, 48), LENGTH),
        rf"fixes a size.*{THIS_FILE}.*reshape\(2, 48\).*`.shape`",
        (lambda m, x: x.reshape(2, x.shape[1] * 8), LENGTH),
    ),
    "a fixed size before an LSTM": (
        (lambda m, x: m.lstm(x.reshape(2, 6, 8))[0], LENGTH),
        "fixes a size",
        None,
    ),
    "too wide a range": (
        (lambda m, x: x + 1 if x.shape[1] < 10 else -x, LENGTH),
        r"every size.*Suggested fixes:\n  length = Dim\('length', max=9\)\nTry: change the Dims",
        (lambda m, x: x + 1 if x.shape[1] < 10 else -x, ({1: Dim("length", max=9)},)),
    ),
    "an example out of range": (
        (lambda m, x: x + 1, ({1: Dim("length", min=8, max=16)},)),
        "outside the range",
        None,
    ),
    "a wrong name": ((lambda m, x: x + 1, {"y": LENGTH[0]}), "does not fit the inputs", None),
    "no such axis": ((lambda m, x: x + 1, ({5: Dim("length")},)), "does not have", None),
    "no Dim": ((lambda m, x: x + 1, ({1: "length"},)), "does not fit the inputs", None),
    "a packed sequence": ((packed, None), f"PackedSequence.*{THIS_FILE}.*padded", None),
}


class OneInput(Lambda):
    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("name", FAILURES)
def test_the_advice_fits_the_failure(name):
    (function, shapes), said, mended = FAILURES[name]
    model = OneInput(function, lstm=nn.LSTM(8, 8, batch_first=True))
    error = refusal(model, dynamic_shapes=shapes)
    assert re.search(said, str(error), re.DOTALL), error
    assert ("torch.cond" in error.advice) == (name == "a branch")
    if mended:
        assert etprof.generate_etrecord(OneInput(mended[0]), X, dynamic_shapes=mended[1]).pte


def test_a_dynamic_axis_of_size_one_asks_for_a_larger_example():
    model, shapes = nn.Linear(8, 8).eval(), ({0: Dim("batch", max=8)},)
    assert "2 or more" in refusal(model, X[:1], dynamic_shapes=shapes).advice
    assert etprof.generate_etrecord(model, X, dynamic_shapes=shapes).pte


def test_a_decoder_that_returns_its_cache_exports_with_the_advised_keyword():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    model, ids = transformers.GPT2Model(config).eval(), torch.tensor([[1, 2, 3]])
    keywords = re.match(r"kwargs=(\{.*?\})", refusal(model, ids).advice)[1]
    assert etprof.generate_etrecord(model, ids, eval(keywords)).pte
