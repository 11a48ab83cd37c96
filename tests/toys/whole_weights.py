"""A whole number format in one file. It rounds every weight to a whole number from -8 to 7."""

import torch

from etprof.records.number_format import Format

FORMAT = Format("whole", weight_bits=4, module=__name__, scale_per="tensor")


def apply(blueprint):
    module = blueprint.module()
    for path, weight in list(module.named_parameters()):
        owner, _, name = path.rpartition(".")
        rounded = torch.nn.Parameter(weight.detach().round().clamp(-8, 7))
        setattr(module.get_submodule(owner), name, rounded)
    return blueprint.export(module)
