"""What a release saved still opens with the same tables, and programs written for it still run."""

import itertools
import json
import math

import frozen
import pandas as pd
import pytest

import etprof
from etprof.analysis.attribution.dynamic_views import DynamicViews
from etprof.formats import saved

VERSIONS = range(1, saved.VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_file_opens_with_the_same_layers(version):
    path = frozen.FOLDER / f"version-{version}.json"
    profile, shown = etprof.load(path), pd.read_csv(path.with_suffix(".csv"))
    pd.testing.assert_frame_equal(profile.layers[shown.columns], shown)
    assert "shared-observer" in set(profile.findings["code"])


def corrected(kind, name, columns):
    """A released table, with the cells that were wrong put right."""
    is_fp32 = kind == "fp32" or name.startswith("fp32/")
    if is_fp32 and "sqnr_drop_db" in columns:
        # All above rounding is equal, so a step from 139 dB to 132 dB is no drop.
        drops = [drop if math.isnan(drop) else 0.0 for drop in columns["sqnr_drop_db"]]
        return columns | {"sqnr_drop_db": drops}
    if kind == "generation" and name.endswith("/findings"):
        # A language model is judged by KL alone, so its phases have no verdict by SQNR.
        kept = [code != "low-accuracy" for code in columns["code"]]
        return {key: list(itertools.compress(cells, kept)) for key, cells in columns.items()}
    if name == "int8-dynamic/findings":
        # Its output reads 11.1 dB, and no finding said so.
        return {
            "code": ["low-accuracy"],
            "severity": ["error"],
            "layer": ["2.narrow:linear#0"],
            "module": ["2.narrow"],
        }
    return columns


@pytest.mark.parametrize("kind", frozen.KINDS)
def test_each_kind_of_result_has_the_tables_that_it_had(kind, monkeypatch):
    """Columns may be added. Attribution runs again on loading, so this holds it too."""
    # The release tied no `et_view` kernel to a layer. The next test covers those.
    monkeypatch.setattr(DynamicViews, "find_calls", lambda *_: {})
    folder = frozen.FOLDER / "version-1"
    then = json.loads((folder / f"{kind}.tables.json").read_text())
    now = frozen.tables_of(etprof.load(folder / f"{kind}.json"))
    for name, columns in then.items():
        columns = corrected(kind, name, columns)
        kept = pd.DataFrame(now[name])[list(columns)]
        pd.testing.assert_frame_equal(kept, pd.DataFrame(columns), rtol=1e-9, atol=1e-12, obj=name)


def test_a_released_language_model_gains_the_layers_of_its_views():
    decode = etprof.load(frozen.FOLDER / "version-1" / "generation.json").decode
    assert decode.summary["attributed_pct"] >= 98
    assert "et_view" not in set(decode.layers["op"])


def test_every_documented_name_parameter_and_flag_is_still_there():
    """interface.json holds what the release's README, user docs and notebooks show, and no more."""
    now = frozen.interface()
    for name, then in json.loads((frozen.FOLDER / "interface.json").read_text()).items():
        assert name in now
        positional = [each for each in then if each[0] not in "*-"]
        assert now[name][: len(positional)] == positional, name
        by_name = {each.removeprefix("*") for each in then if not each.startswith("**")}
        assert by_name <= {each.removeprefix("*") for each in now[name]}, name
