"""A program keeps the model's in-place writes, whatever its number format and backend."""

import pytest
import torch
from models import Lambda, batches, failure, randn
from torch import nn

import etprof
from etprof import Recipe
from etprof.lowering.rewrites import writes
from etprof.upstream import toolchain


def carried(m, x):
    y = m.conv(x) + m.first
    m.first.copy_(y)
    return y


def summed(m, x):
    return m.first.add_(m.conv(x)) * 2


def averaged(m, x):
    m.first.mul_(0.5).add_(m.conv(x), alpha=0.5)
    return m.first * 2


def part_of_the_state(m, x):
    m.first[:, :, :4] = m.conv(x)[:, :, 4:]
    return m.first * 2


def part_of_a_result(m, x):
    y = m.conv(x)
    y[:, :2] = x[:, 2:]
    return m.linear(y)


def through_a_view(m, x):
    y = m.conv(x)
    y[:, :2].relu_()
    return y + 1


def delayed(m, x):
    y = m.conv(x) + m.first + 2 * m.second
    m.first.copy_(m.second)
    m.second.copy_(x)
    return y


def delayed_the_other_way(m, x):
    y = m.conv(x) + m.first + 2 * m.second
    m.second.copy_(m.first)
    m.first.copy_(x)
    return y


def changing_weights(m, x):
    m.matrix.add_(x[0, 0])
    return nn.functional.linear(m.conv(x), m.matrix)


def residual(m, x):
    y = m.conv(x)
    y += x
    return y.relu_()


def model_of(forward):
    torch.manual_seed(0)
    state = {"first": torch.rand(1, 4, 8, 8), "second": torch.rand(1, 4, 8, 8)}
    layers = {"conv": nn.Conv2d(4, 4, 3, padding=1), "linear": nn.Linear(8, 8)}
    return Lambda(forward, matrix=torch.randn(8, 8), **state, **layers).eval()


X = randn(1, 4, 8, 8)


def worst_call_db(forward, **options):
    data = batches(X, 4)
    profile = etprof.profile(
        model_of(forward), X, calibration=data, samples=data, runs=1, **options
    )
    return profile.summary["sqnr_db"]


@pytest.mark.parametrize(
    "forward", [averaged, part_of_the_state, part_of_a_result, through_a_view, changing_weights]
)
def test_static_int8_keeps_a_write(forward):
    assert worst_call_db(forward, recipe="int8") > 25


def test_dynamic_int8_reads_its_input_after_the_write():
    assert worst_call_db(part_of_a_result, recipe="int8-dynamic") > 35


def test_a_cast_does_not_take_a_write_in_place_of_the_buffer():
    assert worst_call_db(summed, recipe=Recipe("fp16", keep_float=[":add#0"])) > 50


@pytest.mark.parametrize("forward", [delayed, delayed_the_other_way])
def test_a_delay_line_passes_on_the_old_value(forward):
    assert worst_call_db(forward) > 100


@pytest.mark.skipif(not toolchain.version("tosa-tools"), reason="Arm's tools are not installed")
@pytest.mark.parametrize("backend", ["ethos-u55-128", "cortex-m55"])
@pytest.mark.parametrize("forward", [carried, summed, through_a_view])
def test_arms_quantizers_keep_a_write_and_the_initial_state(forward, backend):
    assert worst_call_db(forward, backend=backend) > 25


def test_tune_simulates_the_write_too():
    data = batches(X, 4)
    tuned = etprof.tune(model_of(averaged), X, calibration=data, min_sqnr_db=25, runs=1)
    assert tuned.summary["target_met"] and not tuned.recipe.keep_float


@pytest.mark.parametrize(("forward", "expected"), [(residual, False), (through_a_view, True)])
def test_a_residual_block_needs_no_second_trace(forward, expected):
    program = torch.export.export(model_of(forward), (X,))
    assert bool(writes.written_indirectly(program.graph)) == expected


def returns_the_old_tensor(m, x):
    old, m.first = m.first, m.conv(x)
    return old


def keeps_its_input(m, x):
    old, m.first = m.first, x
    return m.conv(old)


def assigns_down_a_line(m, x):
    y = m.conv(x) + m.first
    m.first, m.second = m.second, x + 1
    return y


@pytest.mark.parametrize("forward", [returns_the_old_tensor, keeps_its_input, assigns_down_a_line])
def test_an_assignment_that_export_gets_wrong_is_refused(forward):
    error = failure(model_of(forward), X)
    assert "assigns a new tensor to 'first'" in str(error) and ".clone()" in str(error)


def test_an_assignment_that_export_gets_right_is_kept_and_so_is_the_advised_form():
    def assigns(m, x):
        m.first = m.conv(x) + m.first
        return m.first * 2

    def advised(m, x):
        old = m.first.clone()
        m.first.copy_(m.conv(x))
        return old

    assert worst_call_db(assigns) > 100 and worst_call_db(advised) > 100


def test_a_lost_assignment_is_refused_with_token_ids_and_with_a_small_effect():
    def previous_token(m, ids):
        old, m.last = m.last, ids
        return m.table(old) + 2 * m.table(ids)

    def slow_average(m, x):
        old, m.first = m.first, 0.999 * m.first + 0.001 * x
        return old

    ids = torch.zeros(4, dtype=torch.long)
    model = Lambda(previous_token, table=nn.Embedding(50, 8), last=ids.clone())
    assert "assigns a new tensor" in str(failure(model, ids))
    assert "assigns a new tensor" in str(failure(model_of(slow_average), X))


def copied_twice_and_returned(m, x):
    y = m.conv(x) + m.first - 0.5 * m.second
    m.first.copy_(y)
    m.second.copy_(y)
    return y


def copied_twice(m, x):
    return 2 * copied_twice_and_returned(m, x)


def summed_and_copied(m, x):
    y = m.conv(x) - 0.5 * m.second
    m.second.copy_(m.first.add_(y))
    return y


def assigned_twice(m, x):
    m.first = m.second = m.conv(x) + m.first - 0.5 * m.second
    return 2 * m.first


@pytest.mark.parametrize(
    "forward", [copied_twice_and_returned, copied_twice, summed_and_copied, assigned_twice]
)
@pytest.mark.parametrize(("recipe", "least_db"), [("fp32", 100), ("int8", 25)])
def test_one_value_can_go_to_two_buffers(forward, recipe, least_db):
    assert worst_call_db(forward, recipe=recipe) > least_db


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_float_counter_counts_past_its_calibrated_range(shape):
    def counted(m, x):
        m.count.add_(1)
        return m.linear(x) * m.count

    model = Lambda(counted, linear=nn.Linear(8, 8), count=torch.zeros(shape))
    options = {"calibration": [X] * 2, "samples": [X] * 8}
    assert etprof.profile(model, X, recipe="int8", runs=1, **options).summary["sqnr_db"] > 25
