"""Exports a part for the calls that were recorded, and checks the graph against every one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.export.graph_signature import OutputKind

from etprof.errors import EtprofError, stage
from etprof.model import export, graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.scenarios.pipeline import signatures, structure
from etprof.scenarios.pipeline.application import Site
from etprof.scenarios.pipeline.recording import Call, Excerpt, Recorder, copy_module
from etprof.scenarios.pipeline.signatures import Signature
from etprof.scenarios.pipeline.structure import same_constant
from etprof.upstream import private

MOST_PROGRAMS = 8  # of one part
_STAGE = "Export"
_OTHER_OUTPUTS = (
    "its graph gives other outputs than the part gave for the same arguments. It may draw random "
    "numbers, or read an attribute that other code changes between its calls"
)


@dataclass(frozen=True)
class Exported:
    """One exported graph of a part, and the calls that it takes."""

    signature: Signature
    subject: Subject

    def batches(self, calls: Sequence[Call]) -> list[Batch]:
        """The program's inputs for successive calls."""
        carries_state = self.subject.stateful
        return [
            self.signature.batch(call.arguments, carries_state and n > 0 and not call.was_reset)
            for n, call in enumerate(calls)
        ]


def export_part(recorder: Recorder, stack: ExitStack) -> Iterator[list[Exported]]:
    """Yield each way in which the part exports, the one with the fewest programs first.

    A caller that cannot build one asks for the next. If there is none at all, this raises the first
    failure.
    """
    calls = [call for call in recorder.calls if not call.is_empty]
    if recorder.refusal or not calls:
        raise EtprofError(_STAGE, recorder.refusal or "it is only called with empty tensors")
    failure, has_exported = None, False
    for groups in _groupings(calls):
        try:
            exported = _export_groups(recorder, groups, stack)
        except EtprofError as error:
            failure = failure or error
            continue
        has_exported = True
        yield exported
    if failure and not has_exported:
        raise failure


def _groupings(calls: list[Call]) -> list[list[list[Call]]]:
    """The distinct ways to share the calls among programs."""
    found = {}
    for freedom in signatures.FREEDOMS:
        groups = signatures.group(calls, freedom)
        found[tuple(tuple(map(id, members)) for members in groups)] = groups
    return sorted(found.values(), key=len)


def _export_groups(
    recorder: Recorder, groups: list[list[Call]], stack: ExitStack
) -> list[Exported]:
    if len(groups) > MOST_PROGRAMS:
        cause = (
            f"its calls differ in their constants, ranks or sizes, and would need {len(groups)} "
            f"programs. At most {MOST_PROGRAMS} are built for a part"
        )
        raise EtprofError(_STAGE, cause)
    found = []
    with ExitStack() as attempt:
        for calls in groups:
            with stage(_STAGE, ""):
                exported = _export(recorder, Signature(calls), attempt)
            if exported.subject.stateful and len(groups) > 1:
                cause = "it keeps state, which the programs for its different calls could not share"
                raise EtprofError(_STAGE, cause)
            _check_against_calls(exported)
            found.append(exported)
        stack.enter_context(attempt.pop_all())
    return found


def _export(recorder: Recorder, signature: Signature, stack: ExitStack) -> Exported:
    assert recorder.module is not None
    _check_results(signature)
    site = recorder.site
    module = copy_module(recorder.module, recorder.module.parameters())
    _give_flat_forward(module, site, signature)
    example = signature.batch(signature.example().arguments).copy()
    opening = export.subject(
        _under_its_path(module, site.path).eval(),
        example,
        site.name if site.path else type(site.module).__name__,
        dynamic_shapes=signature.dynamic_shapes(),
    )
    return Exported(signature, stack.enter_context(opening))


def _check_results(signature: Signature) -> None:
    """Apart from its tensors, a result must be the same each time: the program does not give it."""
    first = signature.first
    if not signature.bounds:
        raise EtprofError(_STAGE, "it takes no tensor")
    if not (_output_positions(first) or signature.written):
        raise EtprofError(_STAGE, "it returns no tensor of its own")
    for call in signature.calls:
        is_same = call.result.structure == first.result.structure and all(
            isinstance(other, Excerpt) if isinstance(one, Excerpt) else same_constant(one, other)
            for one, other in zip(first.result.leaves, call.result.leaves)
        )
        if not is_same or call.returned != first.returned:
            cause = "it returns a Python value, or a number of tensors, that changes between calls"
            raise EtprofError(_STAGE, cause)


def _output_positions(call: Call) -> list[int]:
    """The leaves of the result that the program computes."""
    leaves = enumerate(call.result.leaves)
    return [n for n, leaf in leaves if isinstance(leaf, Excerpt) and n not in call.returned]


def _give_flat_forward(module: torch.nn.Module, site: Site, signature: Signature) -> None:
    """Make the copy take and return plain tensors. It also returns the inputs that it writes to."""
    kind, first = type(module), signature.first
    assigned = vars(module).pop(site.method, None)  # a method that was set on the instance
    positions = _output_positions(first)

    def forward(self: torch.nn.Module, *inputs: torch.Tensor) -> Any:
        leaves = signature.leaves(inputs)
        args, kwargs = first.arguments.rebuild(leaves)
        method = assigned or getattr(kind, site.method).__get__(self)
        result = first.result.structure.leaves_of(method(*args, **kwargs))
        outputs = {first.result.names[position]: result[position] for position in positions}
        for position in signature.written:
            outputs[f"input {position}"] = leaves[position]
        return outputs["output"] if list(outputs) == ["output"] else outputs

    module.__class__ = type(kind.__name__, (kind,), {"forward": forward})
    # The part's own hooks run in PyTorch, around the program. torch's own compute its weights.
    for hooks in (private.forward_pre_hooks(module), private.forward_hooks(module)):
        for key, hook in list(hooks.items()):
            if not type(hook).__module__.startswith("torch.nn.utils."):
                del hooks[key]


class _Holder(torch.nn.Module):
    """Holds a part under its path in the user's model, so that its layers have the user's names."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._find_part = attrgetter(path)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._find_part(self)(*inputs)


def _under_its_path(module: torch.nn.Module, path: str) -> torch.nn.Module:
    if not path:
        return module
    holder = _Holder(path)
    parent: torch.nn.Module = holder
    *ancestors, name = path.split(".")
    for ancestor in ancestors:
        parent.add_module(ancestor, torch.nn.Module())
        parent = parent.get_submodule(ancestor)
    parent.add_module(name, module)
    return holder


def _check_against_calls(exported: Exported) -> None:
    """Export freezes attributes and branches, so run the graph on each call that was recorded."""
    signature, subject = exported.signature, exported.subject
    program = subject.program
    kinds = [spec.kind for spec in program.graph_signature.output_specs]
    buffers: dict[str, torch.Tensor] = {}
    for call, batch in zip(signature.calls, exported.batches(signature.calls)):
        if not batch.continues:
            buffers = graph.copy_weights(program, subject.state_names)
        with stage(_STAGE, ""):
            values = graph.run(program, batch.flat(), lambda node, value: value, buffers)
        outputs = [value for value, kind in zip(values, kinds) if kind == OutputKind.USER_OUTPUT]
        for position, output in zip(_output_positions(call), outputs):
            if not call.result.leaves[position].matches(output):
                raise EtprofError(_STAGE, _OTHER_OUTPUTS)


def rebuild_result(
    signature: Signature, arguments: structure.Flat, outputs: Sequence[torch.Tensor]
) -> Any:
    """Do what the part would have done, given its program's outputs: write, and return."""
    first, remaining = signature.first, iter(outputs)
    leaves = list(first.result.copy().leaves)
    for position in _output_positions(first):
        leaves[position] = next(remaining).to(leaves[position].dtype)
    for position in signature.written:
        arguments.leaves[position].copy_(next(remaining))
    for position, argument in first.returned.items():
        leaves[position] = arguments.leaves[argument]
    return first.result.rebuild(leaves)
