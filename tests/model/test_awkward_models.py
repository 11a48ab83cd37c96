"""Models and inputs that the stock flow gets silently wrong, or dies of."""

import copy
import random

import numpy as np
import psutil
import pytest
import torch
from models import Lambda, batches, computed, convnet, randn
from torch import nn
from torch.export import Dim

import etprof
from etprof import EtprofError
from etprof.devices import runtime


def exact(model, *args, **options):
    """The profile, once every layer and output is known to agree with PyTorch."""
    profile = etprof.profile(model, args, runs=3, **options)
    assert profile.summary["sqnr_db"] > 100
    assert len(computed(profile)) and (computed(profile)["sqnr_db"] > 100).all()
    return profile


def test_a_transposed_example_and_one_tensor_passed_twice():
    x = randn(5, 3).T
    samples = [(randn(3, 5, seed=2), randn(3, 5, seed=3))]
    exact(Lambda(lambda m, a, b: a.cumsum(1) - 2 * b), x, x, samples=samples)


@pytest.mark.parametrize("keep", [False, True])
def test_channels_last_weights_and_input(keep):
    model = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval().to(memory_format=torch.channels_last)
    )
    x = randn(1, 3, 8, 6).to(memory_format=torch.channels_last)
    profile = exact(
        model, x, recipe=etprof.Recipe(options={"channels_last": keep}), samples=[x, x.contiguous()]
    )
    assert profile.program.methods[0].inputs[0].dim_order == (
        (0, 2, 3, 1) if keep else (0, 1, 2, 3)
    )
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_state_starts_at_its_initial_value_on_both_sides_for_every_sample():
    model = Lambda(lambda m, x: m.seen.add_(x) * 3, seen=torch.full((6,), 7.0))
    profile = etprof.profile(model, randn(6), samples=batches(randn(6), 3), runs=4)
    assert (
        profile.outputs["max_abs_error"].tolist() == [0]
        and computed(profile)["max_abs_error"].eq(0).all()
    )
    assert model.seen.eq(7).all() and profile.summary["attributed_pct"] == 100


def test_calibration_does_not_advance_the_state_that_ships():
    model = Lambda(
        lambda m, x: m.out(m.seen.add_(x.abs())), seen=torch.full((2, 6), 3.0), out=nn.Linear(6, 6)
    )
    assert etprof.profile(model, randn(2, 6), recipe="int8", runs=1).summary["sqnr_db"] > 25


def test_a_kv_cache():
    def attend(m, x, position):
        m.keys.index_copy_(0, position, m.key(x))
        return (m.query(x) @ m.keys.T).softmax(-1)

    model = Lambda(attend, keys=torch.zeros(8, 4), key=nn.Linear(4, 4), query=nn.Linear(4, 4))
    assert exact(model, randn(1, 4), torch.tensor([2])).summary["attributed_pct"] >= 98
    assert not model.keys.any()


def test_a_cache_that_counts_its_own_position_is_timed_past_its_capacity():
    def remember(m, x):
        m.keys.index_copy_(0, m.position, m.key(x))
        m.position.add_(1)
        return m.keys.sum(0)

    model = Lambda(
        remember,
        keys=torch.zeros(4, 3),
        position=torch.zeros(1, dtype=torch.long),
        key=nn.Linear(3, 3),
    )
    profile = etprof.profile(model, randn(1, 3), runs=12)
    assert (
        profile.summary["sqnr_db"] > 100
        and profile.summary["runs"] == len(profile.measurement.timings["et"]) == 12
    )
    assert (
        not np.isnan(profile.run_times("key:linear#0")).any()
        and not np.isnan(profile.run_times(":sum#0")).any()
    )


def test_a_model_that_writes_to_its_input():
    x = randn(4)
    profile = exact(Lambda(lambda m, x: (x.mul_(2) + 1).sin()), x)
    assert len(profile.outputs) == 1 and torch.equal(x, randn(4))


def test_writing_through_a_view():
    def patch(m, x):
        y = x.sin()
        y[1] += 5
        return y * 2

    profile = etprof.profile(Lambda(patch), randn(3, 3), runs=1)
    assert (
        computed(profile).loc[[":sin#0", ":mul#0"], ["sqnr_db", "local_sqnr_db"]].min().min() > 100
    )
    assert "backend-mismatch" not in set(profile.findings["code"])


def test_a_view_after_an_in_place_call_keeps_its_name_in_int8():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Hardswish(inplace=True), nn.Flatten(), nn.Linear(8, 4)
    ).eval()
    profile = etprof.profile(model, randn(1, 3, 3, 3), recipe="int8", runs=1)
    assert list(computed(profile).index) == [
        "0:conv2d#0",
        "1:hardswish#0",
        "2:flatten#0",
        "3:linear#0",
    ]


def test_a_tensor_whose_contiguous_copy_leaves_the_delegate():
    exact(
        Lambda(lambda m, x: m.fc(x).permute(1, 0).contiguous().cumsum(1), fc=nn.Linear(4, 4)),
        randn(3, 4),
    )


def test_scalar_inputs_and_tied_weights():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = Lambda(
        lambda m, x, gain, flip: m.b(m.again(m.a(x))) * (-gain if flip else gain),
        a=first,
        b=second,
        again=first,
    )
    layers = computed(exact(model, randn(2, 4), 1.5, True))
    assert layers.loc[["a:linear#0", "again:linear#0", "b:linear#0"], "torch_ms"].notna().all()
    assert layers["weight_bytes"].sum() == 4 * (16 + 4 + 4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_one_row(kind):
    layers = computed(exact(nn.Sequential(kind(4, 6, batch_first=True)).eval(), randn(1, 3, 4)))
    row = layers.loc[f"0:{kind.__name__.lower()}#0"]
    assert row["torch_ms"] > 0 and row["macs"] == 3 * (4 if kind is nn.LSTM else 3) * 6 * (4 + 6)


def test_cond_is_one_layer_whichever_branch_runs():
    model = Lambda(
        lambda m, x: torch.cond(
            x.sum() > 0, lambda x: m.a(x).sin(), lambda x: x.sin() + 2, (x.sin(),)
        ),
        a=nn.Linear(4, 4),
    )
    profile = exact(model, torch.ones(2, 4), samples=[torch.ones(2, 4), -torch.ones(2, 4)])
    assert set(computed(profile).index) == {":sum#0", ":gt#0", ":sin#0", ":cond#0"}
    assert profile.summary["attributed_pct"] >= 98


@pytest.mark.parametrize(("dtype", "least"), [(torch.float16, 45), (torch.bfloat16, 30)])
def test_a_half_precision_model(dtype, least):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).eval().to(dtype)
    profile = etprof.profile(model, randn(4, 16).to(dtype), runs=1)
    assert (computed(profile)["sqnr_db"] > least).all() and "backend-mismatch" not in set(
        profile.findings["code"]
    )


@pytest.mark.parametrize("recipe", ["fp32", "int8"])
def test_dynamic_shapes_take_samples_up_to_their_maximum(recipe):
    samples = [randn(2, 4), randn(9, 4)]
    options = {
        "dynamic_shapes": ({0: Dim("rows", max=9)},),
        "calibration": samples,
        "recipe": recipe,
    }
    profile = etprof.profile(
        nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), randn(3, 4), runs=1, **options
    )
    assert profile.outputs["samples"].tolist() == [2] and (computed(profile)["sqnr_db"] > 25).all()


def test_an_automatic_dimension_is_bounded_by_the_example_and_the_notes_say_so():
    profile = etprof.profile(nn.Linear(4, 4), randn(3, 4), dynamic_shapes=({0: Dim.AUTO},), runs=1)
    assert any("Dim.AUTO" in note for note in profile.notes)
    with pytest.raises(EtprofError, match=r"takes float32 up to \[3, 4\]"):
        etprof.generate_etdump(profile.artifacts, randn(5, 4))


def test_the_model_its_mode_and_the_random_state_are_as_they_were():
    model, x = convnet()
    model.train().pool.eval()
    before = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        random.getstate(),
        torch.get_num_threads(),
    )
    numpy_state = np.random.get_state()[1].copy()
    loader = torch.utils.data.DataLoader(
        [(each[0], 3) for each in batches(x, 4)], batch_size=3, shuffle=True
    )
    profile = etprof.profile(
        model, x, recipe="int8", calibration=loader, samples=loader, runs=1, threads=1
    )
    with pytest.raises(EtprofError):
        etprof.profile(model, x[:, :2])
    assert profile.outputs["samples"].tolist() == [4] and "top1_accuracy" in profile.outputs
    assert any("eval mode" in note for note in profile.notes) and profile.summary["sqnr_db"] > 15
    assert (
        model.training
        and model.drop.training
        and not model.pool.training
        and torch.is_grad_enabled()
    )
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (
        torch.equal(torch.get_rng_state(), before[1])
        and (random.getstate(), torch.get_num_threads()) == before[2:]
    )
    assert (np.random.get_state()[1] == numpy_state).all()


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (Lambda(lambda m, x: x if x.sum() > 0 else -x), randn(3), {}, "Export failed.*torch.cond"),
        (
            Lambda(lambda m, x: torch.linalg.eigvalsh(x)),
            torch.eye(3),
            {},
            "Lowering failed|lacks aten::_linalg_eigh",
        ),
        (nn.Linear(4, 4), randn(2, 5), {}, "PyTorch failed.*shapes"),
        (nn.Linear(4, 4), None, {}, "no example input"),
        (nn.Linear(4, 4), randn(2, 4), {"recipe": "int9"}, "no recipe 'int9'.*int8"),
        (nn.Linear(4, 4), randn(2, 4), {"backend": "npu"}, "no backend 'npu'"),
        (nn.Linear(4, 4), randn(2, 4), {"runs": 0}, "runs is 0"),
        (
            nn.Linear(4, 4),
            randn(2, 4),
            {"recipe": "int8", "calibration": []},
            "calibration failed.*empty",
        ),
        (
            nn.Linear(4, 4),
            randn(2, 4),
            {"calibration": [randn(2, 3)]},
            r"batch 0 has shape \[2, 3\]",
        ),
        (
            convnet()[0],
            convnet()[1],
            {"recipe": etprof.Recipe("int8", keep_float=["blok"])},
            "no such module.*block",
        ),
        (len, randn(3), {}, "it is a builtin"),
    ],
)
def test_a_failure_names_its_stage_and_cause_and_what_to_try(
    model, args, options, message, tmp_path
):
    with pytest.raises(EtprofError, match=f"(?s){message}") as caught:
        etprof.profile(model, args, out=tmp_path, **options)
    assert "\nTry: " in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("fate", [EtprofError, KeyboardInterrupt])
def test_a_dead_worker_or_an_interrupt_leaves_nothing_behind(fate, monkeypatch, tmp_path):
    workers, timed = [], runtime.RuntimeSession.time

    def time(self, *arguments, **keywords):
        workers.append(psutil.Process(self._worker.child.process.pid))
        if fate is KeyboardInterrupt:
            raise KeyboardInterrupt
        workers[-1].kill()
        return timed(self, *arguments, **keywords)

    monkeypatch.setattr(runtime.RuntimeSession, "time", time)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(fate, match="worker process died .SIGKILL" if fate is EtprofError else None):
        etprof.profile(nn.Linear(2, 2), randn(1, 2))
    assert not workers[0].is_running() and not list(tmp_path.glob("etprof*"))


def test_a_kernel_that_fails_is_named():
    artifacts = etprof.generate_etrecord(nn.Embedding(4, 2), torch.tensor([1]))
    with pytest.raises(EtprofError, match=r"(?s)Running the program failed.*embedding"):
        etprof.generate_etdump(artifacts, torch.tensor([99]))


def test_a_probe_that_changes_the_program_costs_only_the_layer_errors(monkeypatch):
    from etprof.measure.error import probe_graph

    add_taps = probe_graph.add_taps

    def altered(edge, *others):
        next(iter(edge.state_dict.values())).data.add_(1)
        return add_taps(edge, *others)

    monkeypatch.setattr(probe_graph, "add_taps", altered)
    profile = etprof.profile(nn.Linear(4, 4), randn(2, 4), runs=1)
    assert (
        profile.layers["sqnr_db"].isna().all()
        and len(profile.outputs) == 1
        and profile.summary["et_ms"] > 0
    )
    assert any("probe build's output differs" in note for note in profile.notes)


@pytest.mark.parametrize("skip", [False, True])
def test_a_float_layer_whose_copy_is_quantized_keeps_its_errors(skip):
    def forward(m, x):
        y = m.norm(x).view(1, 6, 6, 8).permute(0, 3, 1, 2).contiguous()
        return m.conv(y).erf(), y.erf() if skip else x

    model = Lambda(forward, norm=nn.LayerNorm(8), conv=nn.Conv2d(8, 8, 1))
    profile = etprof.profile(model, randn(1, 36, 8), recipe="int8", runs=1)
    assert (computed(profile)["sqnr_db"] > 25).all()


def test_fp16_says_that_it_does_not_shrink_convolutions():
    profile = etprof.profile(nn.Conv2d(32, 32, 3), randn(1, 32, 4, 4), recipe="fp16", runs=1)
    assert profile.summary["weight_bytes"] >= 4 * 32 * 32 * 9
    assert any("does not shrink" in note for note in profile.notes)


def test_a_model_that_hooks_itself_on_its_first_call_is_hooked_once_and_left_as_it_was():
    def forward(m, x):
        if not hasattr(m, "hooked"):
            m.hooked = bool(m.linear.register_forward_hook(lambda _, __, y: y * 2))
            m.scales.append(3)
        return m.linear(x) * sum(m.scales)

    model, x = Lambda(forward, linear=nn.Linear(4, 4), scales=[]), randn(1, 4)
    profile = etprof.profile(model, x, runs=1)
    assert not (hasattr(model, "hooked") or model.linear._forward_hooks or model.scales)
    once = 6 * model.linear(x).detach().numpy()
    assert profile.tensors(computed(profile).index[-1])[1] == pytest.approx(once, abs=1e-5)
