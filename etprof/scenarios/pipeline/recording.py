"""Records each call of a part: what went in, and enough of what came out to recognize it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch

from etprof.errors import cause_of
from etprof.model import state
from etprof.scenarios.pipeline import structure
from etprof.scenarios.pipeline.application import Application, Site
from etprof.scenarios.pipeline.structure import Flat

_KEPT_VALUES = 1024  # of each output tensor
_ROUNDING = 1e-3  # of an output's norm. PyTorch's fast paths round differently from a graph.


@dataclass(frozen=True)
class Excerpt:
    """A tensor's form and some of its values. Keeping all of every output would take much more."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Excerpt":
        count = min(tensor.numel(), _KEPT_VALUES)
        places = torch.linspace(0, tensor.numel() - 1, count, dtype=torch.float64).long()
        values = tensor.detach().take(places)
        if values.is_complex():
            values = torch.view_as_real(values)
        return cls(tuple(tensor.shape), tensor.dtype, values.double().nan_to_num(0, 0, 0))

    def matches(self, tensor: torch.Tensor) -> bool:
        other = Excerpt.of(tensor)
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return bool((self.values - other.values).norm() <= _ROUNDING * self.values.norm())


@dataclass(frozen=True)
class Call:
    arguments: Flat  # as they were before the call
    result: Flat  # with an `Excerpt` in place of each tensor
    batch: int | None  # the number of the input. None if only the runtime's results led to it.
    written: tuple[int, ...]  # the positions of the argument leaves that it wrote to
    returned: dict[int, int]  # for a result leaf that is an argument itself, that one's position
    was_reset: bool  # whether other code wrote to the part's buffers since its previous call
    random_state: torch.Tensor | None  # torch's afterwards, if the call drew random numbers

    @property
    def is_empty(self) -> bool:
        """Whether it takes a tensor with no values, as a detector's head does with no boxes."""
        return any(tensor.numel() == 0 for tensor in self.arguments.tensors)


def in_order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments as one value, which does not depend on the order of the keywords."""
    return args, dict(sorted(kwargs.items()))


class Recorder:
    """A handler that lets the part run in PyTorch, and records its calls."""

    def __init__(self, site: Site, model: torch.nn.Module) -> None:
        self.site, self._model = site, model
        self.calls: list[Call] = []
        self.batch: int | None = None
        self.module: torch.nn.Module | None = None  # a copy of the part, as its first call found it
        self.refusal = ""  # why no program can stand in for the part
        self._versions: Any = None

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.refusal or not self._copy_module():
            return function(*args, **kwargs)
        arguments = self._flatten(in_order(args, kwargs), "takes")
        before = arguments.copy()
        was_reset = self._versions != state.versions(self.site.module)
        random_state = torch.get_rng_state()

        result = function(*args, **kwargs)

        self._versions = state.versions(self.site.module)
        after = self._flatten(in_order(args, kwargs), "takes")
        if not _holds_the_same(arguments, after):
            self.refusal = "it changes a list, dict or object that it is given, such as a cache"
        outputs = self._flatten(result, "returns")
        if any(tensor.layout != torch.strided for tensor in (*before.tensors, *outputs.tensors)):
            self.refusal = "it takes or returns a sparse or nested tensor"
        if self.refusal:
            return result
        drew_numbers = not torch.equal(random_state, torch.get_rng_state())
        excerpts = [Excerpt.of(each) if torch.is_tensor(each) else each for each in outputs.leaves]
        call = Call(
            before,
            replace(outputs, leaves=tuple(excerpts)),
            self.batch,
            _written(before, arguments),
            _returned(arguments, outputs),
            was_reset,
            torch.get_rng_state() if drew_numbers else None,
        )
        self.calls.append(call)
        return result

    def _flatten(self, value: Any, verb: str) -> Flat:
        try:
            return structure.flatten(value)
        except (RecursionError, ValueError) as error:
            self.refusal = f"it {verb} a value that cannot be split into tensors: {error}"
            return structure.flatten(None)

    def _copy_module(self) -> bool:
        if self.module is None:
            try:
                self.module = copy_module(self.site.module, self._model.parameters())
            except Exception as error:
                self.refusal = f"it cannot be copied: {cause_of(error)}"
        return self.module is not None


def copy_module(module: torch.nn.Module, shared: Iterable[torch.Tensor]) -> torch.nn.Module:
    """A copy with buffers and attributes of its own, and the same weights."""
    memo: dict[int, Any] = {id(weight): weight for weight in shared}
    with torch.inference_mode(False):
        for each in module.modules():
            for value in vars(each).values():
                if torch.is_tensor(value):  # `deepcopy` refuses one that autograd has recorded
                    memo.setdefault(id(value), value.detach().clone())
        made = copy.deepcopy(module, memo)
    for each in made.modules():
        # An intercepted method is copied as an attribute, which would hide the class's own.
        for name, value in list(vars(each).items()):
            if isinstance(value, MethodType) and value.__func__ is getattr(type(each), name, None):
                del vars(each)[name]
    return made


def _holds_the_same(before: Flat, after: Flat) -> bool:
    if before.structure != after.structure:
        return False
    return all(one is other for one, other in zip(before.leaves, after.leaves))


def _written(before: Flat, after: Flat) -> tuple[int, ...]:
    return tuple(
        position
        for position, (was, now) in enumerate(zip(before.leaves, after.leaves))
        if torch.is_tensor(was) and was.numel() and not state.equal(was, now)
    )


def _returned(arguments: Flat, outputs: Flat) -> dict[int, int]:
    given = {id(leaf): n for n, leaf in enumerate(arguments.leaves) if torch.is_tensor(leaf)}
    return {n: given[id(leaf)] for n, leaf in enumerate(outputs.leaves) if id(leaf) in given}


def record(application: Application, sites: Iterable[Site]) -> dict[Site, Recorder]:
    """Run the user's code on every batch, and record the calls of these parts."""
    recorders = {site: Recorder(site, application.model) for site in sites}
    application.reset()
    for number, batch in enumerate(application.batches):
        for recorder in recorders.values():
            recorder.batch = number
        application.run(recorders, batch)
    return recorders
