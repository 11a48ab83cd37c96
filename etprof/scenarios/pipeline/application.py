"""Runs the user's own code, in the same way each time, with chosen parts intercepted."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from etprof.errors import EtprofError, stage
from etprof.model import plain_model, state
from etprof.model.inputs.batch import Batch, as_tuple
from etprof.scenarios.pipeline import structure
from etprof.upstream import private

FORWARD = "forward"
_READING = "Reading the arguments"
_RUN_ADVICE = (
    "check that the model, or call=, runs on each batch in inputs=. "
    "A batch is one tensor, a tuple of arguments or a dict of keywords, as in inputs=[(x, mask)]"
)

# Stands in for a part. It gets the part's own function, then the call's args and kwargs.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Site:
    """Where a part is in the model: a module, and which of its methods."""

    path: str
    module: torch.nn.Module
    method: str = FORWARD

    @property
    def name(self) -> str:
        """As in `parts=`: "backbone", "vae.decode", or "forward" for the model itself."""
        if self.method == FORWARD:
            return self.path or FORWARD
        return f"{self.path}.{self.method}".lstrip(".")


class Application:
    """The user's model in eval mode, the code that calls it, and its inputs."""

    def __init__(
        self, model: torch.nn.Module, batches: list[Batch], call: Callable[..., Any] | None
    ) -> None:
        self.model, self.batches, self._call = model, batches, call
        self.notes: list[str] = []
        weights = set(map(state.address, model.parameters()))
        self._initial = state.Snapshot(model, weights)
        self._restore_random = _save_random_state(self._own_generators())

    def reset(self) -> None:
        """Put back the model's state and the random numbers, so that a run repeats the last one."""
        self._initial.restore()
        for restore in self._restore_random:
            restore()

    def prepare(self, batch: Batch) -> Callable[[], Any]:
        """A function that runs the user's code on a copy of the batch, which it may write to."""
        args, kwargs = _copy_of(batch.args), _copy_of(batch.kwargs)
        function = partial(self._call, self.model) if self._call else self.model
        return partial(function, *args, **kwargs)

    def run(
        self, handlers: Mapping[Site, Handler], batch: Batch, doing: str = plain_model.RUNNING
    ) -> Any:
        """Run one batch, from the state that the last one left."""
        with intercepted(handlers), stage(doing, _RUN_ADVICE):
            return self.prepare(batch)()

    def _own_generators(self) -> list[Any]:
        """The random generators that the model, the inputs or `call` hold directly."""
        held = [value for module in self.model.modules() for value in vars(module).values()]
        held += [leaf for batch in self.batches for leaf in batch.flat()]
        with suppress(TypeError, ValueError):  # `call` is not a plain function
            variables = inspect.getclosurevars(self._call)  # type: ignore[arg-type]
            held += [*variables.nonlocals.values(), *variables.globals.values()]
        return held


def _save_random_state(values: Iterable[Any]) -> list[Callable[[], Any]]:
    """Functions that restore the global generators, and any that are among `values`."""
    restore: list[Callable[[], Any]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    for value in (torch.default_generator, *values):
        if isinstance(value, torch.Generator | np.random.RandomState):
            restore.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            source = value.bit_generator
            restore.append(partial(setattr, source, "state", source.state))
        elif type(value) is random.Random:
            restore.append(partial(value.setstate, value.getstate()))
    return restore


def _copy_of(value: Any) -> Any:
    """Copy the tensors and containers. An object that holds no tensor is passed as it is."""

    def copy_leaf(leaf: Any) -> Any:
        try:
            flat = structure.flatten(leaf)
        except structure.TooDeepError:
            return leaf
        if flat.tensors or isinstance(leaf, np.ndarray):
            return flat.rebuild(flat.copy().leaves)
        return leaf

    return private.pytree.tree_map(copy_leaf, value)


def read_batches(given: Any) -> list[Batch]:
    advice = "a list of batches, as in inputs=[x] or inputs=[(x, mask)]"
    if isinstance(given, torch.Tensor | np.ndarray | Mapping):
        given = [given]
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise EtprofError(_READING, f"inputs is a {type(given).__name__}", advice)
    batches = []
    with stage(_READING, advice):
        for item in given:
            if isinstance(item, Mapping):
                batches.append(Batch((), _copy_of(dict(item))))
            else:
                batches.append(Batch(_copy_of(as_tuple(item))))
    if not batches:
        raise EtprofError(_READING, "inputs is empty, or was already used up", advice)
    return batches


@contextmanager
def open_application(
    model: Any, batches: list[Batch], call: Callable[..., Any] | None = None
) -> Iterator[Application]:
    """Yield the `Application`, and then restore the user's model."""
    if not isinstance(model, torch.nn.Module):
        advice = "an nn.Module. Put several in an nn.ModuleDict, and pass your own code as call="
        raise EtprofError(_READING, f"the model is a {type(model).__name__}", advice)
    if call is not None and not callable(call):
        advice = "a function that takes the model, and then the arguments in one batch"
        raise EtprofError(_READING, f"call is a {type(call).__name__}", advice)
    with state.preserved(model):
        plain, notes = plain_model.make_plain(model, batches[0])
        application = Application(plain, batches, call)
        application.notes += notes
        try:
            yield application
        finally:
            application.reset()


class _Intercept:
    """Takes the place of a module's method. The module's own hooks still run around it."""

    def __init__(self, site: Site, handler: Handler, running: list[Site]) -> None:
        self._site, self._handler, self._running = site, handler, running
        self.__wrapped__ = getattr(site.module, site.method)  # `inspect.signature` follows this

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._running:  # this call is inside another part, whose program includes it
            return self.__wrapped__(*args, **kwargs)
        self._running.append(self._site)
        try:
            return self._handler(self.__wrapped__, args, kwargs)
        finally:
            self._running.pop()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module gets its own method back."""
        return copy.deepcopy(self.__wrapped__, memo)


@contextmanager
def intercepted(handlers: Mapping[Site, Handler]) -> Iterator[None]:
    """While the block runs, each call of a part goes to its handler."""
    running: list[Site] = []
    with ExitStack() as stack:
        for site, handler in handlers.items():
            attributes = vars(site.module)
            if site.method in attributes:
                stack.callback(attributes.update, {site.method: attributes[site.method]})
            else:
                stack.callback(attributes.pop, site.method, None)
            attributes[site.method] = _Intercept(site, handler, running)
        yield
