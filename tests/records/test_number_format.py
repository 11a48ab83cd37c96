"""Every recipe has a `Format`, also one with a user's quantizer and one that is unknown."""

import pytest

from etprof.records.recipe import Recipe


class UsersQuantizer:
    pass


@pytest.mark.parametrize("recipe", [Recipe(UsersQuantizer()), Recipe(UsersQuantizer()).named()])
def test_a_users_quantizer_is_calibrated_and_can_be_tuned_also_once_saved(recipe):
    assert recipe.format.is_quantized and recipe.format.calibrates and recipe.format.has_quantizer
    assert recipe.format.weight_bits is None and not recipe.format.is_float


@pytest.mark.parametrize("base", [None, "a format that this etprof lacks"])
def test_an_unknown_recipe_is_neither_float_nor_quantized(base):
    unknown = Recipe(base).format
    assert not (unknown.is_float or unknown.is_quantized or unknown.has_narrow_weights)
