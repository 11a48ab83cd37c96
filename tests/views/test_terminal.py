from etprof.views import terminal
from etprof.views.grids import Grid


def test_long_prose_in_a_table_is_wrapped_and_loses_no_word():
    change = "static int8 with dynamic Linears, with encoder.layer.0.output and pooler in float"
    grid = Grid.of_texts({"Change": [change], "Speed-up": ["1.50×"]})
    _heading, *lines = terminal.aligned(grid, has_prose=True)
    assert " ".join(lines).replace("1.50×", "").split() == change.split()
    assert max(map(len, lines)) < len(change)
