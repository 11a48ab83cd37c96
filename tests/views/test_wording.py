import math

import pytest

from etprof.views import wording


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("et_ms", 0.012345, "12.3 µs"),
        ("et_ms", 9.996, "10.0 ms"),
        ("et_ms", 1234.5, "1.23 s"),
        ("et_ms", math.nan, "–"),
        ("sqnr_db", math.inf, "exact"),
        ("sqnr_db", -math.inf, "−∞ dB"),
        ("sqnr_drop_db", math.inf, "∞ dB"),
        ("max_abs_error", math.inf, "inf"),
        ("sram_bytes", 3 << 20, "3.00 MiB"),
        ("et_pct", 0.01, "<0.1%"),
        ("top1_agreement", 0.5, "50.0%"),
        ("target_met", False, "no"),
        ("shape", (), "scalar"),
    ],
)
def test_a_value_is_written_in_the_unit_of_its_key(key, value, text):
    assert wording.show(key, value) == text


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("could not read /home/me/models/a.pte: cut short", "could not read a.pte: cut short"),
        (r'File "C:\Users\me\net.py", line 3', 'File "net.py", line 3'),
        (
            "see https://example.org/a/b, and/or docs/views.md",
            "see https://example.org/a/b, and/or docs/views.md",
        ),
    ],
)
def test_absolute_paths_lose_their_folders(text, left):
    assert wording.pathless(text) == left


def test_shortened_names_keep_the_numbers_that_tell_them_apart():
    names = [f"encoder.layer.{n}.attention.self:scaled_dot_product_attention#0" for n in range(12)]
    short = {wording.shortened(name, 40) for name in names}
    assert len(short) == 12
    assert max(map(len, short)) <= 40
