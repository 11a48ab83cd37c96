"""The model's inputs: the user's example, and the calibration data and samples that match it."""

from etprof.model.inputs.batch import (
    Batch,
    example,
    leaves,
    made_up,
    named_leaves,
    ordered,
    to_numpy,
)
from etprof.model.inputs.data import Data

__all__ = [
    "Batch",
    "Data",
    "example",
    "leaves",
    "made_up",
    "named_leaves",
    "ordered",
    "to_numpy",
]
