"""How much a share that was measured on a few samples says about other data like them."""

import math

from etprof.analysis.words import count
from etprof.records.measurement import CALIBRATION, Measurement
from etprof.records.number_format import format_named

_SIGNIFICANCE = 0.05  # the statements hold with 95% confidence


def lowest_share(hits: int, items: int) -> float:
    """The one-sided Clopper-Pearson bound: any lower true share would rarely give so many hits."""
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        if _chance_of_at_least(hits, items, middle) < _SIGNIFICANCE:
            low = middle
        else:
            high = middle
    return low


def _chance_of_at_least(hits: int, items: int, share: float) -> float:
    chance = 0.0
    for right in range(hits, items + 1):
        wrong = items - right
        log_ways = math.lgamma(items + 1) - math.lgamma(right + 1) - math.lgamma(wrong + 1)
        chance += math.exp(log_ways + right * math.log(share) + wrong * math.log1p(-share))
    return chance


def items_needed(share: float) -> int:
    """How many items show this share, if the program gets every one of them right."""
    return math.ceil(math.log(_SIGNIFICANCE) / math.log(share))


def sentences(measurement: Measurement) -> list[str]:
    """For the result of `optimize`: what its limits were checked on, and how sure that is."""
    goal, outputs = measurement.goal, measurement.outputs
    if goal is None or not outputs or "held_out_samples" not in measurement.facts:
        return []
    samples, held_out = int(outputs[0].metrics["samples"]), measurement.facts["held_out_samples"]
    assert isinstance(held_out, int)
    checked = f"That was measured on {count(samples, 'sample')}"
    if not held_out:
        return [f"{checked} that the search itself used, so other data may do worse."]
    if held_out < samples:
        found = [f"{checked}, of which {held_out} were new to the search and not repeated."]
    else:
        found = [f"{checked} that the search did not see."]
    recipe = measurement.recipe
    formats = [recipe.base_format, *map(format_named, recipe.layer_formats.values())]
    reads_data = recipe.corrections or any(each.calibrates for each in formats)
    if measurement.error_source == CALIBRATION and reads_data:
        found.append("They did help to calibrate the program; pass samples= for a stricter test.")

    for name, wanted in goal.at_least.items():
        counted = [each for each in outputs if name in each.items]
        if not counted:
            continue
        worst = min(counted, key=lambda each: each.metrics[name])
        items = max(worst.items[name] * held_out // samples, 1)
        # Charge every miss to the held-out items, since it is not known which samples had them.
        misses = math.ceil(round((1 - worst.metrics[name]) * worst.items[name], 6))
        shown = lowest_share(max(items - misses, 0), items)
        text = (
            f"With 95% confidence, {count(items, 'item')} show that {name} is at least "
            f"{math.floor(1000 * shown) / 10:g}% on data like them"
        )
        if shown < wanted <= worst.metrics[name]:
            text += f", which does not prove {100 * wanted:g}%"
            if 0 < wanted < 1 and items < items_needed(wanted):
                text += f": that takes at least {items_needed(wanted)}"
        found.append(f"{text}.")
    return found
