"""The float model's and the runtime's tensor for each layer, on the first sample, in one .npz."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from etprof.formats import files

Pair = tuple[np.ndarray, np.ndarray]  # the float model's, and the runtime's


def write(path: Path, pairs: Mapping[str, Pair]) -> None:
    """Entries are numbered, since a layer's id need not be a valid name in a zip."""
    arrays = {}
    for number, (reference, actual) in enumerate(pairs.values()):
        arrays[f"{number}_0"] = reference
        arrays[f"{number}_1"] = actual
    np.savez(path, calls=np.array(list(pairs), str), **arrays)  # type: ignore[arg-type]


def read(path: Path, call: str) -> Pair | None:
    with files.reading(path), np.load(path) as archive:
        calls = archive["calls"].tolist()
        if call not in calls:
            return None
        number = calls.index(call)
        return archive[f"{number}_0"], archive[f"{number}_1"]
