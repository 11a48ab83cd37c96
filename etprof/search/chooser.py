"""Chooses a format for each group of layers, at the lowest cost that stays within a goal.

It knows nothing about models. It needs each option's cost, in any unit, and a function that
simulates an assignment of options to groups.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

# For each group, the cost of each format that it can take. The first format is the most accurate.
Options = Mapping[str, Mapping[str, float]]
Assignment = dict[str, str]  # a format for every group

_HUGE_ERROR = 1e30  # replaces infinity and NaN, so that errors can be subtracted and sorted
_MOST_TRIES = 4  # of the bisection, and of the single steps that follow it
_FAR_MORE = 4  # one step's error is "far more" than another's above this ratio


@dataclass(frozen=True)
class Outcome:
    """The result of simulating one assignment."""

    # A smooth measure of the loss, to which groups add roughly independently: noise power, or KL.
    error: float
    is_within: bool  # whether the goal's limits hold


@dataclass(frozen=True)
class _Step:
    """Moves one group to a cheaper format."""

    group: str
    format: str
    price: float  # the error that it adds, for each unit of cost that it saves


def most_accurate(options: Options) -> Assignment:
    return {group: next(iter(costs)) for group, costs in options.items()}


def cheapest(options: Options) -> Assignment:
    """Each group's cheapest format. Of two with the same cost, it takes the one listed first."""
    return {group: min(costs, key=costs.__getitem__) for group, costs in options.items()}


def cost_of(options: Options, assignment: Assignment) -> float:
    return sum(options[group][name] for group, name in assignment.items())


def choose(
    options: Options,
    simulate: Callable[[Assignment], Outcome],
    estimate: Callable[[Assignment], float] | None = None,
) -> Assignment:
    """Return the cheapest assignment found within the limits, or else the most accurate one.

    It measures the error of each option alone, ranks the options by the error that they add for
    the cost that they save, and bisects that ranking. `simulate` is called about log2(options) + 5
    times. `estimate` is called once for each option, and gives only the error, so it can use less
    data. Neither is cached here: cache them to choose again under a stricter limit.
    """
    if simulate(cheapest(options)).is_within:
        return cheapest(options)
    errors = _errors_alone(options, estimate or (lambda each: simulate(each).error))
    steps = [step for group in options for step in _steps_of(group, options[group], errors[group])]
    steps.sort(key=lambda step: step.price)

    def after(count: int) -> Assignment:
        return most_accurate(options) | {step.group: step.format for step in steps[:count]}

    within = 0
    for tries_left in reversed(range(_MOST_TRIES)):
        beyond = len(steps) + 1
        while beyond - within > 1:
            middle = (within + beyond) // 2
            if simulate(after(middle)).is_within:
                within = middle
            else:
                beyond = middle
        if within == len(steps):
            return after(within)
        if not tries_left or not _is_misranked(errors, after(within), steps[within:], simulate):
            break
        # Leave that group as it is, so that it does not hold back the steps after it.
        steps[within:] = [step for step in steps[within:] if step.group != steps[within].group]
    return _take_smaller_steps(options, errors, after(within), steps[within], simulate)


def _errors_alone(options: Options, estimate: Callable[[Assignment], float]) -> Options:
    """The error that each option adds while every other group has its most accurate format."""

    def error_of(assignment: Assignment) -> float:
        error = estimate(assignment)
        return error if error < _HUGE_ERROR else _HUGE_ERROR

    accurate = most_accurate(options)
    floor = error_of(accurate)
    errors = {}
    for group, costs in options.items():
        errors[group] = {accurate[group]: 0.0}
        for name, cost in costs.items():
            if cost < costs[accurate[group]]:
                errors[group][name] = max(error_of(accurate | {group: name}) - floor, 0.0)
    return errors


def _steps_of(group: str, costs: Mapping[str, float], errors: Mapping[str, float]) -> list[_Step]:
    """The steps from a group's most accurate format to its cheapest, each at the best price."""
    steps: list[_Step] = []
    current, last_price = next(iter(costs)), 0.0
    while True:
        prices = {
            name: (errors[name] - errors[current]) / (costs[current] - costs[name])
            for name in errors
            if costs[name] < costs[current]
        }
        if not prices:
            return steps
        current = min(prices, key=prices.__getitem__)
        last_price = max(last_price, prices[current])  # so that sorting keeps a group's order
        steps.append(_Step(group, current, last_price))


def _is_misranked(
    errors: Options,
    chosen: Assignment,
    steps: list[_Step],
    simulate: Callable[[Assignment], Outcome],
) -> bool:
    """Whether the first step was refused although a later one, with far more error, is allowed.

    That happens when a limit does not follow the error, as top-1 agreement on nearly equal scores.
    """

    def error_of(step: _Step) -> float:
        return errors[step.group][step.format]

    refused = steps[0]
    others = [step for step in steps if step.group != refused.group]
    worse = [step for step in others if error_of(step) > _FAR_MORE * error_of(refused)]
    if not worse:
        return False
    mildest = min(worse, key=error_of)
    return simulate(chosen | {mildest.group: mildest.format}).is_within


def _take_smaller_steps(
    options: Options,
    errors: Options,
    chosen: Assignment,
    refused: _Step,
    simulate: Callable[[Assignment], Outcome],
) -> Assignment:
    """The step `refused` added too much error. Try a few that add less, largest saving first."""

    def added_error(group: str, name: str) -> float:
        return errors[group][name] - errors[group][chosen[group]]

    def saving(move: tuple[str, str]) -> float:
        group, name = move
        return options[group][chosen[group]] - options[group][name]

    too_much = added_error(refused.group, refused.format)
    moves = [(group, name) for group in errors for name in errors[group]]
    for _ in range(_MOST_TRIES):
        moves = [move for move in moves if saving(move) > 0 and added_error(*move) < too_much]
        if not moves:
            break
        group, name = max(moves, key=saving)
        if simulate(chosen | {group: name}).is_within:
            too_much -= added_error(group, name)
            chosen = chosen | {group: name}
        else:
            too_much = added_error(group, name)
    return chosen
