import handmade
import pytest

from etprof.analysis.tables import Tables
from etprof.views import rows


@pytest.mark.parametrize("depth", [0, 1, 2, None])
def test_groups_agree_with_by_module(depth):
    tables = Tables(handmade.fused_attention())
    groups, expected = rows.grouped(rows.of(tables), "module", depth), tables.by_module(depth)
    assert [group.module for group in groups] == list(expected["module"])
    for key, column in {"time": "et_ms", "torch_ms": "torch_ms", "sqnr_db": "sqnr_db"}.items():
        assert [getattr(group, key) for group in groups] == pytest.approx(
            list(expected[column]), nan_ok=True
        )


def test_time_is_split_by_where_it_was_spent():
    whole = rows.merged("all", rows.of(Tables(handmade.chain())))
    assert whole.parts == {"delegate": 12, "overhead": 1, "portable": 3}


def test_a_group_with_an_untimed_layer_is_a_lower_bound():
    groups = {
        group.name: group for group in rows.grouped(rows.of(Tables(handmade.estimated())), "module")
    }
    assert (groups["block"].time_text("ms"), groups["head"].time_text("ms")) == (
        "≥ 6.00 ms",
        "5.00 ms",
    )
