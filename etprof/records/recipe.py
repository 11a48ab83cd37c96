"""The `Recipe` record: how to quantize and lower a model."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from etprof.errors import EtprofError
from etprof.records.number_format import CUSTOM, Format, format_named
from etprof.records.places import count_places, covers, most_specific
from etprof.records.values import plain

DEFAULT_BACKEND = "xnnpack"
_DEFAULT_GROUP_SIZE = 32
THEN = "+"  # joins backends that fall back in order, as in "vulkan+xnnpack"
FOLD_CONSTANTS, UNSHARE = "fold-constants", "unshared-weights"
EMBEDDING_BITS = "embedding_bits"
# The fields that list modules and layers, each with the words that describe its effect.
PLACES = {"keep_float": "in float", "dynamic": "dynamic", "keep_portable": "portable"}
LISTS = ("rewrites", *PLACES, "corrections")
FLOAT32, DYNAMIC_INT8 = "fp32", "int8-dynamic"  # what `keep_float` and `dynamic` are short for


@dataclass(frozen=True)
class Recipe:
    """How to build a model. Pass one as `recipe=` when a recipe's name is not enough.

    `base` and `backend` may be left out: the call's own `backend`, then the defaults, fill them in.

    Args:
        base: "fp32", "fp16", "int8", "int8-per-tensor", "int8-dynamic", "8da4w" or, on an
            Ethos-U, "16a8w"; or a PT2E `Quantizer` of your own.
        backend: A backend's name, such as "xnnpack", "vulkan", "coreml", "cortex-m" or
            "ethos-u55-128"; or a list of names and your own partitioners, which fall back in order.
        keep_float: What stays in float32: modules (with their submodules), and layer ids such as
            ":cat#0". "" is the whole model. It is short for "fp32" in `formats`.
        options: Settings of the recipe or the backend, such as `channels_last` or
            `embedding_bits`. docs/reference.md lists them.
        passes: Transform passes of your own, which run on the edge graph before it is partitioned,
            as `transform_passes` do in ExecuTorch. A profile keeps only their names.
        rewrites: Named changes to the graph that keep its function, such as "plain-attention".
            docs/cures.md lists them.
        dynamic: The modules and layers that take dynamic int8. It is short for "int8-dynamic" in
            `formats`, but leaves embeddings alone and gives way to `keep_float`.
        keep_portable: The modules and layers that stay outside the delegate.
        formats: Another format than `base` for some modules, layer ids, or patterns such as
            "layers.*.mlp.down_proj" and "layers.[0-3,11]". The most specific key wins. An
            embedding takes the bits of its format's weights: 8 for "int8", and 4 for "8da4w".
        corrections: Changes to the weights after which the same formats lose less accuracy:
            "equalize", "rotate" and "gptq".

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
    formats: Mapping[str, str] = field(default_factory=dict)
    corrections: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in LISTS:
            given = getattr(self, name)
            listed = [given] if isinstance(given, str) else given
            object.__setattr__(self, name, plain(tuple(listed)))
        if isinstance(self.options, Mapping):
            options = {name: plain(value) for name, value in self.options.items()}
            object.__setattr__(self, "options", options)
        formats = {} if self.formats is None else self.formats
        if not isinstance(formats, Mapping):
            advice = "a dict, such as formats={'head': 'fp32'}"
            raise EtprofError("Choosing the recipe", f"formats is {formats!r}", advice)
        formats = {plain(place): plain(name) for place, name in formats.items()}
        object.__setattr__(self, "formats", formats)
        passes = self.passes if isinstance(self.passes, list | tuple) else [self.passes]
        object.__setattr__(self, "passes", tuple(each for each in passes if each is not None))

    @property
    def base_format(self) -> Format:
        """The format of the layers that `formats`, `keep_float` and `dynamic` do not name."""
        return format_named(_name(self.base))

    @property
    def format(self) -> Format:
        """The program's main number format, as in `recipe.format.weight_bits`.

        That is the base's. But a program is not float32 if some of its layers are quantized, so
        it then takes the first of their formats.
        """
        if not self.base_format.is_float32:
            return self.base_format
        layer_formats = map(format_named, self.layer_formats.values())
        return next((each for each in layer_formats if each.is_quantized), self.base_format)

    @property
    def layer_formats(self) -> dict[str, str]:
        """`formats`, with the entries that `keep_float` and `dynamic` are short for."""
        dynamic = dict.fromkeys(self.dynamic, DYNAMIC_INT8)
        return {**dynamic, **self.formats, **dict.fromkeys(self.keep_float, FLOAT32)}

    @property
    def places_by_format(self) -> dict[str, list[str]]:
        """The keys of `formats`, listed under the name of their format."""
        places: dict[str, list[str]] = {}
        for place, name in self.formats.items():
            places.setdefault(name, []).append(place)
        return places

    @property
    def is_all_float32(self) -> bool:
        """Whether nothing is quantized or in half precision, not even an embedding's table."""
        return self.format.is_float32 and not self.options.get(EMBEDDING_BITS)

    @property
    def group_size(self) -> int:
        """How many of a Linear's int4 weights share a scale."""
        return self.options.get("group_size", _DEFAULT_GROUP_SIZE)

    def _own_format(self, module: str, layer: str) -> Format | None:
        """The format of the most specific key that covers a layer, if any key does."""
        formats = self.layer_formats
        place = most_specific(formats, module, layer)
        if place is None:
            return None
        if place not in self.formats and covers(self.keep_float, module, layer):
            return format_named(FLOAT32)
        return format_named(formats[place])

    def format_of(self, module: str, layer: str = "") -> Format:
        """The format of a module, or of one layer of it, as in `recipe.format_of("head.0")`."""
        return self._own_format(module, layer) or self.base_format

    def embedding_bits_of(self, module: str, layer: str = "") -> int | None:
        """The bits of an embedding's table, or None if it is not quantized."""
        own = replace(self, dynamic=())._own_format(module, layer)
        if own is None:
            return self.options.get(EMBEDDING_BITS)
        return own.weight_bits if own.is_quantized else None

    def keeps(self, module: str, layer: str = "") -> bool:
        """Whether the recipe names a module or layer to stay in float, as in `keeps("head.0")`."""
        own = self._own_format(module, layer)
        return own is not None and own.is_float32

    def adding(self, **more: Any) -> "Recipe":
        """Return a copy with more entries or options, as in `adding(keep_float=["head"])`.

        A format that is added for a module or layer replaces the one that it had.
        """
        changed: dict[str, Any] = {"options": {**self.options, **more.pop("options", {})}}
        formats = more.pop("formats", {})
        for name in ("keep_float", "dynamic"):
            changed[name] = [place for place in getattr(self, name) if place not in formats]
        replaced = []
        for name, added in more.items():
            listed = [added] if isinstance(added, str) else list(added)
            changed[name] = tuple(dict.fromkeys([*changed.get(name, getattr(self, name)), *listed]))
            if name in ("keep_float", "dynamic"):
                replaced += listed
        remaining = {place: name for place, name in self.formats.items() if place not in replaced}
        return replace(self, formats={**remaining, **formats}, **changed)

    def without_places(self, dropped: Container[str]) -> "Recipe":
        """Return a copy that no longer names these modules, patterns or layers."""
        lists: dict[str, Any] = {
            name: [place for place in getattr(self, name) if place not in dropped]
            for name in PLACES
        }
        formats = {place: name for place, name in self.formats.items() if place not in dropped}
        return replace(self, formats=formats, **lists)

    def with_base(self, base: Any) -> "Recipe":
        """Return a copy in which every layer takes `base`, except those that stay in float."""
        in_float = {place: name for place, name in self.formats.items() if name == FLOAT32}
        changed = replace(self, base=base, dynamic=(), formats=in_float)
        return replace(changed, corrections=()) if changed.format.is_float else changed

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
        for name, places in self.places_by_format.items():
            parts.append(f"{count_places(places)} in {name}")
        parts += self.corrections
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
        if self.formats:
            arguments.append(f"formats={self.formats}")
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


def _name(part: object) -> str | None:
    if part and isinstance(part, list | tuple) and all(isinstance(each, str) for each in part):
        return THEN.join(part)
    return part if isinstance(part, str | None) else CUSTOM


def _name_of_pass(transform: object) -> str:
    if isinstance(transform, str):
        return transform
    return getattr(transform, "__name__", type(transform).__name__)
