"""What each released format version saved still opens, with the table that it showed then."""

from pathlib import Path

import pandas as pd
import pytest

import etprof
from etprof.formats import saved


@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
def test_a_released_file_opens_with_the_same_layers(version):
    path = Path(__file__).parent / "released" / f"version-{version}.json"
    profile, shown = etprof.load(path), pd.read_csv(path.with_suffix(".csv"))
    pd.testing.assert_frame_equal(profile.layers[shown.columns], shown)
    assert "shared-observer" in set(profile.findings["code"])
