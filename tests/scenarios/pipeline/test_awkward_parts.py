"""Parts that are called in ways that a plain profile never meets. In fp32 the result must match."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import etprof
from etprof.analysis.accuracy.quality import ROUNDING_DB


class Holder(nn.Module):
    """A model whose `forward` is `code(self, x)`."""

    def __init__(self, code, **modules):
        super().__init__()
        self.code = code
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(code):
    return Holder(code, fc=nn.Linear(8, 8))


def profile(code, part, inputs=None, **options):
    inputs = inputs or [torch.randn(4, 8), torch.randn(4, 8)]
    model = Holder(code, part=part).eval()
    return etprof.profile_pipeline(model, inputs, **({"parts": ["part"], "runs": 1} | options))


def assert_matches(run):
    assert run.summary["sqnr_db"] > ROUNDING_DB
    assert not [note for note in run.notes if "ran in PyTorch" in note]


def test_calls_of_other_sizes_share_one_dynamic_program():
    run = profile(lambda m, x: torch.cat([m.part(x[:n]) for n in (1, 4, 2)]), nn.Linear(8, 8))
    assert_matches(run)
    assert run.parts.loc["part", ["calls", "programs"]].tolist() == [3, 1]
    (value,) = run["part"].measurement.method.inputs
    assert value.dynamic and value.shape == (4, 8)
    assert run.breakdown.usage["part"].times == (run.parts.loc["part", "et_ms"],)


def test_calls_of_another_rank_or_constant_get_a_program_each():
    def code(m, x):
        return m.part(x, twice=True) + m.part(x[None], twice=True)[0] + m.part(x)

    run = profile(code, layer(lambda m, x, twice=False: m.fc(x) * (2 if twice else 1)))
    assert_matches(run)
    assert run.programs_of("part") == ["part", "part#2", "part#3"]
    assert run.parts.loc["part", "calls"] == 3


def test_a_branch_on_the_size_is_not_frozen_into_a_dynamic_program():
    part = layer(lambda m, x: m.fc(x) if x.shape[0] > 1 else -m.fc(x))
    run = profile(lambda m, x: torch.cat([m.part(x), m.part(x[:1])]), part)
    assert_matches(run)
    assert run.parts.loc["part", "programs"] == 2


def test_a_number_that_picks_a_branch_stays_a_constant():
    part = layer(lambda m, x, step: m.fc(x) if step > 0 else m.fc(x).relu())
    run = profile(lambda m, x: m.part(m.part(x, 0), 1), part)
    assert_matches(run)
    assert run.parts.loc["part", "programs"] == 2


@dataclass(frozen=True)
class Features:
    maps: list
    name: str
    extra: dict


def test_a_part_takes_and_returns_dataclasses_lists_and_dicts():
    def inner(m, given, *, bias):
        maps = [m.fc(each) + bias for each in given.maps]
        return Features(maps, given.name + "!", {"sum": given.extra["x"].sum(0), "none": None})

    def code(m, x):
        made = m.part(Features([x, x * 2], "a", {"x": x}), bias=x[0])
        assert type(made) is Features and made.name == "a!" and made.extra["none"] is None
        return made

    run = profile(code, layer(inner))
    assert_matches(run)
    assert list(run.outputs["output"]) == ["maps.0", "maps.1", "name", "extra.sum"]
    assert list(run["part"].outputs["output"]) == ["maps.0", "maps.1", "extra.sum"]


def test_writes_to_a_parts_input_and_output_reach_the_code_around_it():
    def inner(m, x, total):
        total += x
        return m.fc(x), total

    def code(m, x):
        total = torch.ones_like(x)
        y, same = m.part(x, total)
        y.mul_(3)
        same.add_(1)  # this is `total` itself
        x.zero_()
        return y + total

    inputs = [torch.randn(4, 8)]
    before = inputs[0].clone()
    assert_matches(profile(code, layer(inner), inputs))
    assert torch.equal(inputs[0], before)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        self.total.add_(self.fc(x))
        return self.total * 2


@pytest.mark.parametrize("resets", [False, True])
def test_a_parts_state_lasts_from_call_to_call_until_it_is_reset(resets):
    def code(m, x):
        if resets:
            m.part.total.zero_()
        return m.part(m.part(x))

    part = Accumulator()
    assert_matches(profile(code, part))
    assert not part.total.any()


@pytest.mark.parametrize("initial", [None, torch.zeros(4, 8)])
def test_a_part_whose_state_the_code_around_it_reads_stays_in_pytorch(initial):
    def keep_for_later(m, x):
        m.kept = m.fc(x)
        return m.kept.relu()

    part = layer(keep_for_later)
    part.kept = initial
    run = profile(lambda m, x: m.part(x) + m.part.kept, part, parts=["part", "part.fc"])
    assert_matches(run)
    assert list(run) == ["part.fc"] and "other code reads" in run.left_out["part"]


def test_a_module_with_two_names_is_one_part():
    shared = nn.Linear(8, 8)
    model = Holder(lambda m, x: m.second(m.first(x)), first=shared, second=shared)
    run = etprof.profile_pipeline(model, [torch.randn(4, 8)], ["first", "second"], runs=1)
    assert_matches(run)
    assert list(run) == ["first"] and run.parts.loc["first", "calls"] == 2


def test_a_method_can_be_a_part():
    class Codec(nn.Linear):
        def decode(self, x):
            return nn.functional.linear(x, self.weight.t())

    run = profile(lambda m, x: m.part.decode(m.part(x)), Codec(8, 8), parts=["part.decode"])
    assert_matches(run)
    assert list(run) == ["part.decode"]


def test_both_sides_get_the_same_random_numbers_and_the_users_stay_as_they_were():
    generator = torch.Generator().manual_seed(1)

    def call(model, x):
        with torch.inference_mode():
            x = x + torch.randn_like(x) + random.random() + np.random.rand()
            return model(x) + torch.randn(4, 8, generator=generator)

    model, inputs = nn.Linear(8, 8), [torch.randn(4, 8)]
    states = torch.get_rng_state(), generator.get_state()
    run = etprof.profile_pipeline(model, inputs, call=call, runs=1)
    assert_matches(run)
    assert list(run) == ["forward"]
    assert all(map(torch.equal, states, (torch.get_rng_state(), generator.get_state())))


def test_code_that_does_not_repeat_itself_gets_no_error_of_the_result():
    run = profile(lambda m, x: m.part(x) + np.random.default_rng().random(), nn.Linear(8, 8))
    assert run.outputs.empty and np.isnan(run.summary["sqnr_db"])
    assert any("another result each time" in note for note in run.notes)
    assert run.parts.loc["part", "sqnr_db"] > ROUNDING_DB


def test_hooks_run_once_and_a_hooked_module_is_not_hidden_in_a_part():
    seen = []
    body = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    body[0].register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    body[0].register_forward_hook(lambda module, args, output: seen.append(output) or output * 2)
    run = profile(lambda m, x: m.part(x) + seen.pop(), body, parts=None)
    assert_matches(run)
    assert list(run) == ["part.0"] and not seen
    assert "'part.0' has a hook" in run.left_out["part"]


def test_parts_that_no_program_can_replace_are_named_and_the_rest_stands():
    def code(m, x):
        for scale in (1, 2):
            m.scaled.scale = scale
            x = m.scaled(x)
        return m.good(m.appends(m.noisy(m.branches(x)), []))

    model = Holder(
        code,
        good=nn.Linear(8, 8),
        idle=nn.Linear(8, 8),
        scaled=layer(lambda m, x: m.fc(x) * m.scale),
        noisy=layer(lambda m, x: m.fc(x) + torch.randn_like(x)),
        branches=layer(lambda m, x: m.fc(x) if x.sum() > 0 else -m.fc(x)),
        appends=layer(lambda m, x, cache: cache.append(x) or m.fc(x)),
    )
    parts = [name for name, _ in model.named_children()]
    run = etprof.profile_pipeline(model, [torch.randn(4, 8)], parts, runs=1)
    assert_matches(run)
    causes = run.parts["error"]
    assert list(run) == ["good"] and "never called" in causes["idle"]
    assert "other outputs" in causes["scaled"] and "other outputs" in causes["noisy"]
    assert "depends on the values" in causes["branches"] and "changes a list" in causes["appends"]
    left_out = run.findings[run.findings["code"] == "part-left-out"]
    assert set(left_out["part"]) == set(parts) - {"good"}
    with pytest.raises(etprof.EtprofError, match="never called"):
        run["idle"]


def test_a_size_that_only_the_runtimes_results_lead_to_runs_on_the_runtime():
    def code(m, x):
        # Quantization makes close scores equal, so fewer are distinct.
        distinct = m.score(x).unique()
        return m.part(distinct[:, None].repeat(1, 8)).sum(0)

    model = Holder(code, score=nn.Linear(8, 1), part=nn.Linear(8, 8))
    run = etprof.profile_pipeline(
        model, [torch.randn(400, 8)], ["score", "part"], {"score": "int8"}, runs=1
    )
    assert not [note for note in run.notes if "ran in PyTorch" in note]
    assert run["part"].measurement.method.inputs[0].dynamic


@pytest.mark.parametrize("failing_run", [1, 5, 6])  # recording, in PyTorch, and on the runtime
def test_an_exception_in_the_middle_leaves_the_model_as_it_was(failing_run):
    runs = []

    def code(m, x):
        y = m.part(x)
        runs.append(None)
        if len(runs) == failing_run:
            raise KeyError("in the middle")
        return y

    model = Holder(code, part=Accumulator()).train()
    attributes = [set(vars(module)) for module in model.modules()]
    values = copy.deepcopy(model.state_dict())
    with pytest.raises(etprof.EtprofError, match="in the middle"):
        etprof.profile_pipeline(model, [torch.randn(4, 8)], ["part"], runs=1)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(torch.equal(values[name], each) for name, each in model.state_dict().items())
    assert model.part.training and type(model.part) is Accumulator


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": []}, "inputs is empty"),
        ({"inputs": 3}, "inputs is a int"),
        ({"parts": ["prat"]}, "no module or method 'prat'"),
        ({"parts": []}, "parts is"),
        ({"call": "loop"}, "call is a str"),
        ({"recipe": {"part": "int9"}}, "no recipe 'int9'"),
        ({"recipe": {"part.fc": "int8"}, "parts": ["part"]}, "'part.fc' is not one of the parts"),
        ({"recipe": etprof.Recipe("int8", keep_float=["fc"])}, "no module 'fc'"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_runs(arguments, cause):
    model = Holder(lambda m, x: pytest.fail("it ran"), part=layer(None))
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.profile_pipeline(model, **({"inputs": [torch.zeros(8)]} | arguments))
