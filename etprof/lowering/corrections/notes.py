"""What a profile says about the corrections in its recipe."""

from collections.abc import Iterator, Sequence

from etprof.analysis.words import listed
from etprof.lowering.corrections import CORRECTIONS, that_change_floats


def correction_notes(asked: Sequence[str], applied: Sequence[str], has_data: bool) -> Iterator[str]:
    """`has_data` is False if the example input was all that the corrections could calibrate on."""
    for name in asked:
        if name not in applied:
            yield f"The correction {name} found nothing to change in this model and format."
    if changing := that_change_floats(applied):
        yield (
            f"The tensors between layers are changed by {listed(changing)}, and the outputs are "
            "not. Per-layer errors and ranges refer to the float model after the same change."
        )
    calibrated = [name for name in applied if CORRECTIONS[name].needs_data]
    if calibrated and not has_data:
        yield (
            f"The example input was the only data for {listed(calibrated)}. "
            "Pass calibration= with real data."
        )
