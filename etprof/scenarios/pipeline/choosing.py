"""Finds the parts that the user named, or else the largest submodules that export."""

import difflib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.scenarios.pipeline import exporting, recording, shared_state
from etprof.scenarios.pipeline.application import Application, Site, intercepted
from etprof.scenarios.pipeline.exporting import Exported
from etprof.scenarios.pipeline.recording import Recorder
from etprof.upstream import private

_READING = "Reading the arguments"
_NEVER_CALLED = "it was never called, other than from inside another part"
# Hooks from these packages compute weights, or collect outputs that the module itself returns.
_LIBRARIES = ("torch.nn.utils.", "transformers.")


@dataclass
class Part:
    """A part that exports. `other_ways` has more exports, in case these cannot be built."""

    recorder: Recorder
    exported: list[Exported]
    other_ways: Iterator[list[Exported]]

    @classmethod
    def export(cls, recorder: Recorder, stack: ExitStack) -> "Part":
        ways = exporting.export_part(recorder, stack)
        return cls(recorder, next(ways), ways)


@dataclass
class Choice:
    parts: dict[Site, Part] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by the name of each part
    is_complete: bool = True  # False if the time ran out first


def find_sites(model: torch.nn.Module, names: Any) -> list[Site]:
    """The parts that the user named. A module with two names is one part, under the first."""
    names = [names] if isinstance(names, str) else names
    is_list = isinstance(names, Sequence) and all(isinstance(name, str) for name in names)
    if not is_list or not names:
        advice = "a list of names from model.named_modules(), or leave parts= out"
        raise EtprofError(_READING, f"parts is {names!r}", advice)
    modules = dict(model.named_modules(remove_duplicate=False))
    sites: dict[tuple[int, str], Site] = {}
    for name in names:
        path, _, method = name.rpartition(".")
        if name in modules:
            site = Site(name, modules[name])
        elif path in modules and callable(getattr(type(modules[path]), method, None)):
            site = Site(path, modules[path], method)
        else:
            similar = difflib.get_close_matches(name, modules, cutoff=0.4)
            advice = f"a name from model.named_modules(), such as {similar or list(modules)[1:6]}"
            raise EtprofError(_READING, f"the model has no module or method {name!r}", advice)
        sites.setdefault((id(site.module), site.method), site)
    return list(sites.values())


def choose(
    application: Application,
    named: list[Site] | None,
    stack: ExitStack,
    progress: Callable[[str], None],
    too_large: Iterable[torch.nn.Module] = (),
    deadline: float = math.inf,
) -> Choice:
    """Export the named parts. With none, start at the model and descend wherever export fails.

    A call from inside a part is not recorded, since that part's program includes it. So after
    a failure the calls are recorded again, and a part whose calls changed is exported again. The
    search skips the modules in `too_large`, and starts no export after `deadline`.
    """
    choice = Choice()
    called = set() if named else _called_modules(application) - set(map(id, too_large))
    sites = named or _largest_called(Site("", application.model), called)
    while sites:
        recorders = recording.record(application, sites)
        failed = []
        for site, recorder in recorders.items():
            earlier = choice.parts.pop(site, None)
            if earlier and len(earlier.recorder.calls) == len(recorder.calls):
                choice.parts[site] = earlier
            elif time.monotonic() > deadline:
                choice.is_complete = False
            elif recorder.calls or recorder.refusal:
                progress(f"Exporting {site.name}")
                try:
                    if not named:
                        _refuse_inner_hooks(site)
                    choice.parts[site] = Part.export(recorder, stack)
                except EtprofError as error:
                    choice.left_out[site.name] = error.cause
                    failed.append(site)
        if choice.parts and not failed:
            exported = {site: recorders[site] for site in choice.parts}
            failed = shared_state.parts_that_share(application, exported)
            for site in failed:
                del choice.parts[site]
                choice.left_out[site.name] = shared_state.CAUSE
        if not failed or not choice.is_complete:
            break
        sites = _replace_failed(sites, failed, called)
    for site in named or ():
        if site not in choice.parts:
            choice.left_out.setdefault(site.name, _NEVER_CALLED)
    return choice


def _replace_failed(sites: list[Site], failed: list[Site], called: set[int]) -> list[Site]:
    """Put its submodules in the place of each part that failed, and keep each module once."""
    found: dict[tuple[int, str], Site] = {}
    called -= {id(site.module) for site in failed}
    for site in sites:
        for each in _largest_called(site, called) if site in failed else [site]:
            found.setdefault((id(each.module), each.method), each)
    return list(found.values())


def _largest_called(site: Site, called: set[int]) -> list[Site]:
    """The module itself if it is called. For one that is not, such as a list, those inside it."""
    if id(site.module) in called:
        return [site]
    found = []
    for name, child in site.module.named_children():
        found += _largest_called(Site(f"{site.path}.{name}".lstrip("."), child), called)
    return found


def _called_modules(application: Application) -> set[int]:
    """The ids of the modules that run and have weights. A lone ReLU is not worth a program."""
    model, called = application.model, set()
    modules = [each for each in model.modules() if _has_weights(each) or not _has_weights(model)]

    def noting(module: torch.nn.Module) -> Callable[..., Any]:
        def note(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            called.add(id(module))
            return function(*args, **kwargs)

        return note

    application.reset()
    with ExitStack() as stack:
        for module in modules:  # one at a time, so that calls from inside each other count too
            stack.enter_context(intercepted({Site("", module): noting(module)}))
        for batch in application.batches:
            application.run({}, batch)
    return called


def _has_weights(module: torch.nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def hooked_inside(site: Site) -> str:
    """The name of a submodule with a hook of the user's, which a program would not call."""
    for name, module in site.module.named_modules(prefix=site.path):
        hooks = [
            *private.forward_pre_hooks(module).values(),
            *private.forward_hooks(module).values(),
        ]
        is_own = [not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks]
        if module is not site.module and any(is_own):
            return name
    return ""


def _refuse_inner_hooks(site: Site) -> None:
    if name := hooked_inside(site):
        raise EtprofError("Export", f"{name!r} has a hook, which a program would not call")
