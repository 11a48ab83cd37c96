"""The `Recipe` record: how to quantize and lower a model."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from etprof.records.number_format import CUSTOM, Format, format_named
from etprof.records.values import plain

DEFAULT_BACKEND = "xnnpack"
THEN = "+"  # joins backends that fall back in order, as in "vulkan+xnnpack"
FOLD_CONSTANTS = "fold-constants"
EMBEDDING_BITS = "embedding_bits"
# The fields that list modules and layers, each with the words that describe its effect.
PLACES = {"keep_float": "in float", "dynamic": "dynamic", "keep_portable": "portable"}
LISTS = ("rewrites", *PLACES)


@dataclass(frozen=True)
class Recipe:
    """How to build a model. Pass one as `recipe=` when a recipe's name is not enough.

    `base` and `backend` may be left out: the call's own `backend`, then the defaults, fill them in.

    Args:
        base: "fp32", "fp16", "int8", "int8-per-tensor", "int8-dynamic" or "8da4w"; or a PT2E
            `Quantizer` of your own.
        backend: A backend's name, such as "xnnpack", "vulkan", "coreml", "cortex-m" or
            "ethos-u55-128"; or a list of names and your own partitioners, which fall back in order.
        keep_float: What stays in float32: modules (with their submodules), and layer ids such as
            ":cat#0". "" is the whole model.
        options: Settings of the recipe or the backend, such as `channels_last` or
            `embedding_bits`. docs/reference.md lists them.
        passes: Transform passes of your own, which run on the edge graph before it is partitioned,
            as `transform_passes` do in ExecuTorch. A profile keeps only their names.
        rewrites: Named changes to the graph that keep its function, such as "plain-attention".
            docs/cures.md lists them.
        dynamic: The modules and layers that take dynamic int8, where `base` is static.
        keep_portable: The modules and layers that stay outside the delegate.

    Example:
        etprof.profile(model, x, recipe=etprof.Recipe("int8", keep_float=["head"]))
    """

    # These are `Any` because quantizers and partitioners are torch types, and records load without
    # torch.
    base: Any = None
    backend: Any = None
    keep_float: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    passes: tuple[Any, ...] = ()
    rewrites: tuple[str, ...] = ()
    dynamic: tuple[str, ...] = ()
    keep_portable: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in LISTS:
            given = getattr(self, name)
            listed = [given] if isinstance(given, str) else given
            object.__setattr__(self, name, plain(tuple(listed)))
        if isinstance(self.options, Mapping):
            options = {name: plain(value) for name, value in self.options.items()}
            object.__setattr__(self, "options", options)
        passes = self.passes if isinstance(self.passes, list | tuple) else [self.passes]
        object.__setattr__(self, "passes", tuple(each for each in passes if each is not None))

    @property
    def format(self) -> Format:
        """What is known about the number format, as in `recipe.format.weight_bits`."""
        return format_named(_name(self.base))

    def keeps(self, module: str, layer: str = "") -> bool:
        """Whether a module, or one layer of it, stays in float, as in `recipe.keeps("head.0")`."""
        return covers(self.keep_float, module, layer)

    def adding(self, **more: Any) -> "Recipe":
        """Return a copy with more list entries or options, as in `adding(keep_float=["head"])`."""
        changed: dict[str, Any] = {"options": {**self.options, **more.pop("options", {})}}
        for name, added in more.items():
            listed = [added] if isinstance(added, str) else added
            changed[name] = tuple(dict.fromkeys([*getattr(self, name), *listed]))
        return replace(self, **changed)

    def named(self) -> "Recipe":
        """Return this recipe in a form that can be saved to a file.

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
        parts = [_name(self.base) or "unknown recipe"]
        if bits := self.options.get(EMBEDDING_BITS):
            parts.append(f"{EMBEDDING_BITS}={bits}")
        for name, fate in PLACES.items():
            if places := getattr(self, name):
                parts.append(f"{count_places(places)} {fate}")
        if len(self.rewrites) > 1:
            parts.append(f"{len(self.rewrites)} rewrites")
        else:
            parts += self.rewrites
        return ", ".join(parts)

    @property
    def code(self) -> str:
        """Python source that creates this recipe, with placeholder names for your own objects."""
        named = self.named()
        arguments = ["your_quantizer" if named.base == CUSTOM else repr(named.base)]
        if named.backend == CUSTOM:
            arguments.append("backend=your_partitioners")
        elif named.backend not in (None, DEFAULT_BACKEND):
            arguments.append(f"backend={named.backend!r}")
        for name in LISTS:
            if listed := getattr(self, name):
                arguments.append(f"{name}={list(listed)}")
        if self.options:
            arguments.append(f"options={self.options}")
        if self.passes:
            arguments.append("passes=your_passes")
        return f"etprof.Recipe({', '.join(arguments)})"

    def __repr__(self) -> str:
        arguments = [repr(self.base)]
        for name, value in vars(self).items():
            if value and name != "base":
                arguments.append(f"{name}={value!r}")
        return f"etprof.Recipe({', '.join(arguments)})"


def count_places(places: tuple[str, ...]) -> str:
    if "" in places:
        return "all"
    layers = sum(map(is_layer_id, places))
    counts = {"module": len(places) - layers, "layer": layers}
    return " and ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items() if n)


def is_layer_id(name: str) -> bool:
    return bool(re.search(r":\w+#\d+$", name))


def covers(places: Iterable[str], module: str, layer: str = "") -> bool:
    """Whether a list of modules and layer ids names this layer, or a module that contains it."""
    return any(place == layer or inside(module, place) for place in places)


def _name(part: object) -> str | None:
    if part and isinstance(part, list | tuple) and all(isinstance(each, str) for each in part):
        return THEN.join(part)
    return part if isinstance(part, str | None) else CUSTOM


def _name_of_pass(transform: object) -> str:
    if isinstance(transform, str):
        return transform
    return getattr(transform, "__name__", type(transform).__name__)


def inside(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` or lies under it. `layer10` is not inside `layer1`."""
    return not ancestor or module == ancestor or module.startswith(ancestor + ".")
