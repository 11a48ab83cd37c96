"""The chooser, on made-up layers whose errors add up, so that the best answer is known."""

import itertools
import math
import random

import pytest

from etprof.search import chooser


def simulator(errors, limit, calls=None):
    def simulate(assignment):
        if calls is not None:
            calls.append(assignment)
        error = sum(errors[group][name] for group, name in assignment.items())
        return chooser.Outcome(error, error <= limit)

    return simulate


def random_layers(seed, count):
    draw, costs, errors = random.Random(seed), {}, {}
    for group in map(str, range(count)):
        size, error = draw.uniform(1, 10), draw.lognormvariate(0, 1.5)
        costs[group] = {"fp32": 4 * size, "int8": size, "int4": 0.6 * size}
        errors[group] = {"fp32": 0, "int8": error, "int4": 100 * error}
    return costs, errors


@pytest.mark.parametrize("limit", [3, 30, 300])
def test_it_comes_near_the_answer_of_an_exhaustive_search(limit):
    excess = []
    for seed in range(10):
        costs, errors = random_layers(seed, 7)
        simulate = simulator(errors, limit)
        every = (dict(zip(costs, names)) for names in itertools.product(*costs.values()))
        least = min(chooser.cost_of(costs, each) for each in every if simulate(each).is_within)
        chosen = chooser.choose(costs, simulate)
        assert simulate(chosen).is_within
        excess.append(chooser.cost_of(costs, chosen) / least)
    assert sum(excess) / len(excess) < 1.03


def test_it_finds_the_layers_that_ruin_the_output_with_few_full_simulations():
    costs, errors = random_layers(0, 100)
    errors["3"] |= {"int8": math.inf, "int4": math.nan}
    errors["70"] |= {"int8": 1e9, "int4": 1e9}
    calls = []
    chosen = chooser.choose(
        costs, simulator(errors, 1e8, calls), lambda each: simulator(errors, 0)(each).error
    )
    assert {group for group, name in chosen.items() if name != "int4"} == {"3", "70"}
    assert len(calls) <= 13


def test_a_layer_that_breaks_a_limit_with_little_error_does_not_hold_back_the_others():
    costs = {"head": {"fp32": 4, "int8": 1}, "embedding": {"fp32": 400, "int8": 100}}
    errors = {"head": {"fp32": 0, "int8": 1e-6}, "embedding": {"fp32": 0, "int8": 1}}

    def simulate(assignment):
        error = simulator(errors, math.inf)(assignment).error
        return chooser.Outcome(error, assignment["head"] == "fp32")

    assert chooser.choose(costs, simulate) == {"head": "fp32", "embedding": "int8"}


def test_a_format_that_saves_nothing_is_not_chosen():
    costs = {"a": {"fp32": 1, "int8": 2}, "b": {"fp32": 2, "int8": 1}}
    errors = {group: {"fp32": 0, "int8": 1} for group in costs}
    assert chooser.choose(costs, simulator(errors, 9)) == {"a": "fp32", "b": "int8"}


def test_a_goal_out_of_reach_gives_the_most_accurate_formats():
    costs, errors = random_layers(0, 5)
    assert set(chooser.choose(costs, simulator(errors, -1)).values()) == {"fp32"}
