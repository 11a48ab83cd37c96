"""How a model is to be built."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

CUSTOM = "custom"


@dataclass(frozen=True)
class Recipe:
    """A base recipe's name or a PT2E `Quantizer`, a backend, the modules kept in float, and options.

    `base` and `backend` may be left out: the call's own `backend`, then the defaults, fill them in.
    """

    base: Any = None
    backend: Any = None
    keep_float: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kept: Iterable[str] = (
            (self.keep_float,) if isinstance(self.keep_float, str) else self.keep_float
        )
        object.__setattr__(self, "keep_float", tuple(kept))

    def keeps(self, module: str) -> bool:
        return any(inside(module, kept) for kept in self.keep_float)

    def named(self) -> "Recipe":
        """This recipe as a file can hold it: a user's quantizer or partitioners become "custom"."""
        base, backend = (
            p if isinstance(p, str | None) else CUSTOM for p in (self.base, self.backend)
        )
        return replace(self, base=base, backend=backend)

    def to_json(self) -> str:
        return json.dumps(vars(self.named()))

    @property
    def label(self) -> str:
        named, kept = self.named(), len(self.keep_float)
        return (named.base or "unknown recipe") + (
            f", {kept} module{'s' * (kept > 1)} in float" if kept else ""
        )

    def __repr__(self) -> str:
        given = "".join(
            f", {name}={value!r}" for name, value in vars(self).items() if value and name != "base"
        )
        return f"etprof.Recipe({self.base!r}{given})"


def inside(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` or lies under it. `layer10` is not inside `layer1`."""
    return not ancestor or module == ancestor or module.startswith(ancestor + ".")
