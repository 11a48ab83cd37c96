"""How a model is to be built."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from etprof.records.values import plain

CUSTOM = "custom"  # stands in a file for a quantizer or partitioners of the user's own
DEFAULT_BACKEND = "xnnpack"


@dataclass(frozen=True)
class Recipe:
    """How to build a model: what every `recipe=` takes where a name is not enough.

    `base` and `backend` may be left out: the call's own `backend`, then the defaults, fill them in.

    Args:
        base: "fp32", "fp16", "int8", "int8-per-tensor", "int8-dynamic" or "8da4w"; or a PT2E
            `Quantizer` of your own.
        backend: A backend's name, such as "xnnpack", "portable" or "ethos-u55-128"; or a list of
            partitioners of your own.
        keep_float: The modules that stay in float32, each with all under it. "" is the whole model.
        options: Settings of the recipe or the backend, such as `channels_last`.
            docs/reference.md lists them.
        passes: Transform passes of your own, which run on the edge graph before it is partitioned,
            as `transform_passes` do in ExecuTorch. A profile keeps only their names.

    Example:
        etprof.profile(model, x, recipe=etprof.Recipe("int8", keep_float=["head"]))
    """

    # The types of a quantizer and of a partitioner are torch's, and a record opens without torch.
    base: Any = None
    backend: Any = None
    keep_float: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    passes: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        kept = [self.keep_float] if isinstance(self.keep_float, str) else self.keep_float
        object.__setattr__(self, "keep_float", plain(tuple(kept)))
        if isinstance(self.options, Mapping):
            options = {name: plain(value) for name, value in self.options.items()}
            object.__setattr__(self, "options", options)
        passes = self.passes if isinstance(self.passes, list | tuple) else [self.passes]
        object.__setattr__(self, "passes", tuple(each for each in passes if each is not None))

    def keeps(self, module: str) -> bool:
        """Whether the module of this name stays in float, as in `recipe.keeps("head.0")`."""
        return any(inside(module, kept) for kept in self.keep_float)

    def named(self) -> "Recipe":
        """This recipe as a file can hold it.

        A user's quantizer or partitioners become "custom", and each pass becomes its name.
        """
        passes = tuple(map(_name_of_pass, self.passes))
        return replace(self, base=_name(self.base), backend=_name(self.backend), passes=passes)

    def to_json(self) -> str:
        """The fields of `named()`, as a JSON object."""
        return json.dumps(vars(self.named()))

    @property
    def label(self) -> str:
        """A few words for a title, as in "int8, 2 modules in float"."""
        base, kept = _name(self.base) or "unknown recipe", len(self.keep_float)
        if not kept:
            return base
        if "" in self.keep_float:
            return f"{base}, all in float"
        return f"{base}, {kept} {'module' if kept == 1 else 'modules'} in float"

    def __repr__(self) -> str:
        arguments = [repr(self.base)]
        for name, value in vars(self).items():
            if value and name != "base":
                arguments.append(f"{name}={value!r}")
        return f"etprof.Recipe({', '.join(arguments)})"


def _name(part: object) -> str | None:
    return part if isinstance(part, str | None) else CUSTOM


def _name_of_pass(transform: object) -> str:
    if isinstance(transform, str):
        return transform
    return getattr(transform, "__name__", type(transform).__name__)


def inside(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` or lies under it. `layer10` is not inside `layer1`."""
    return not ancestor or module == ancestor or module.startswith(ancestor + ".")
