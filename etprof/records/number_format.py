"""The number formats that a recipe can build a model in, and what is true of each.

Code asks a `Format` what it needs to know, and never compares its name. So a new format is one
entry in `FORMATS`, and one module whose `apply(blueprint)` returns the converted graph.
"""

from dataclasses import dataclass
from typing import Literal

CUSTOM = "custom"  # what a saved recipe holds in place of the user's quantizer or partitioners
_PT2E = "etprof.lowering.recipes.pt2e"


@dataclass(frozen=True)
class Format:
    name: str
    weight_bits: int | None  # None if etprof cannot know it
    module: str = ""  # the module that converts the float graph; "" if the graph stays as it is
    # How many weights share a scale. It is None if they are floats, or if etprof cannot know it.
    scale_per: Literal["tensor", "channel", "group"] | None = None
    calibrates: bool = False  # the activations have static scales, found from calibration data
    is_dynamic: bool = False  # the activations get their scales while the program runs
    activation_bits: int = 8  # of the activations, if they are quantized

    @property
    def is_known(self) -> bool:
        """False for a user's own quantizer, and for a program whose recipe is unknown."""
        return self.weight_bits is not None

    @property
    def is_quantized(self) -> bool:
        return self.scale_per is not None or self.calibrates or self.is_dynamic

    @property
    def is_float(self) -> bool:
        """An unknown format is neither float nor quantized."""
        return self.is_known and not self.is_quantized

    @property
    def is_float32(self) -> bool:
        return self.is_float and self.weight_bits == 32

    @property
    def is_float16(self) -> bool:
        return self.is_float and self.weight_bits == 16

    @property
    def is_dynamic_int8(self) -> bool:
        return self.is_dynamic and self.weight_bits == 8

    @property
    def has_narrow_weights(self) -> bool:
        """Whether its weights have fewer than 8 bits."""
        return self.weight_bits is not None and self.weight_bits < 8

    @property
    def has_wide_activations(self) -> bool:
        """Whether its activations are integers of more than 8 bits."""
        return self.activation_bits > 8

    @property
    def has_quantizer(self) -> bool:
        """Whether a PT2E quantizer applies it. `tune` can switch one off for single layers."""
        return self.module == _PT2E


FORMATS = {
    each.name: each
    for each in [
        Format("fp32", 32),
        Format("fp16", 16, "etprof.lowering.recipes.fp16"),
        Format("int8", 8, _PT2E, "channel", calibrates=True),
        Format("int8-per-tensor", 8, _PT2E, "tensor", calibrates=True),
        Format("int8-dynamic", 8, _PT2E, "channel", is_dynamic=True),
        Format("8da4w", 4, "etprof.lowering.recipes.int4", "group", is_dynamic=True),
        Format("16a8w", 8, _PT2E, "channel", calibrates=True, activation_bits=16),
    ]
}
# A user's quantizer may have static scales, so it is always given the calibration data.
_USERS_QUANTIZER = Format(CUSTOM, None, _PT2E, calibrates=True)
_UNKNOWN = Format("unknown recipe", None)


def format_named(name: str | None) -> Format:
    if name == CUSTOM:
        return _USERS_QUANTIZER
    return FORMATS.get(name or "", _UNKNOWN)
