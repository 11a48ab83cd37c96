"""The float model's and the runtime's tensor for each layer, on the first sample, in one .npz."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from etprof.formats import files

Pair = tuple[np.ndarray, np.ndarray]


def write(path: Path, pairs: Mapping[str, Pair]) -> None:
    """Entries are numbered, since a layer's id need not be a valid name in a zip."""
    arrays = {
        f"{number}_{side}": pair[side]
        for number, pair in enumerate(pairs.values())
        for side in (0, 1)
    }
    np.savez(path, calls=np.array(list(pairs), str), **arrays)  # type: ignore[arg-type]


def read(path: Path, call: str) -> Pair | None:
    with files.reading(path), np.load(path) as archive:
        calls = archive["calls"].tolist()
        return (
            (archive[f"{calls.index(call)}_0"], archive[f"{calls.index(call)}_1"])
            if call in calls
            else None
        )
