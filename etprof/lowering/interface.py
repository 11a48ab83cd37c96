"""Works out how a built program is called, and how that differs from calling the model."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from etprof.model import graph, inputs
from etprof.model.export import Subject
from etprof.records.program import Axis, Interface, Method, Port, Program, Value
from etprof.upstream import private

_LETTERS = "nmkpqr"  # the names of dynamic sizes

Letters = dict[Any, Any]  # maps each of export's symbols, such as s27, to a letter


def with_interface(built: Program, subject: Subject, edge: ExportedProgram) -> Program:
    """Add the `interface` of the program's first method, which was lowered from `edge`."""
    (method, *others), program = built.methods, subject.program
    traced = _traced_inputs(program)
    letters = _name_symbols(traced)
    parameters = inspect.signature(subject.model.forward).parameters
    named = _input_names(subject, list(parameters.values()))
    if len(named) != len(method.inputs):
        return built

    ports = []
    for (_, name), value, example in zip(named, method.inputs, traced):
        ports.append(Port(value, name, _input_axes(example, letters, program)))
    interface = Interface(
        tuple(ports),
        _outputs(method, program, edge, ports, letters),
        _state(edge),
        _signature_order(named, list(parameters)),
    )
    return replace(built, methods=(replace(method, interface=interface), *others))


def _traced_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensor or the constant that export saw for each input."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [
        node.meta.get("val") for node, spec in zip(nodes, specs) if spec.kind.name == "USER_INPUT"
    ]


def _input_names(subject: Subject, parameters: list[inspect.Parameter]) -> list[tuple[str, str]]:
    """For each input: the parameter that it is passed in, and its own name, as in "boxes.0"."""
    positional = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    args = subject.example.args
    arguments = list(zip(positional, args))
    arguments.append((rest, args[len(positional) :]))
    arguments += subject.example.kwargs.items()

    named = []
    for parameter, argument in arguments:
        named += [(parameter, name) for name, _ in inputs.named_leaves({parameter: argument})]
    return named


def _signature_order(named: list[tuple[str, str]], parameters: list[str]) -> tuple[str, ...]:
    """Keywords that the signature takes as **kwargs have no order there, so they stay in place."""
    declared = [each for each in named if each[0] in parameters]
    ordered = iter(sorted(declared, key=lambda each: parameters.index(each[0])))
    expected = [next(ordered) if each in declared else each for each in named]
    return () if expected == named else tuple(name for _, name in expected)


def _dynamic_sizes(traced: Any) -> dict[int, Any]:
    """The formula of each dynamic axis, by its index."""
    shape = traced.shape if torch.is_tensor(traced) else ()
    symbolic = {n: size.node.expr for n, size in enumerate(shape) if isinstance(size, torch.SymInt)}
    return {index: formula for index, formula in symbolic.items() if formula.free_symbols}


def _name_symbols(traced_inputs: Sequence[Any]) -> Letters:
    letters: Letters = {}
    for traced in traced_inputs:
        for formula in _dynamic_sizes(traced).values():
            for symbol in sorted(formula.free_symbols - letters.keys(), key=str):
                number = len(letters)
                name = _LETTERS[number] if number < len(_LETTERS) else f"n{number}"
                letters[symbol] = type(symbol)(name, **symbol.assumptions0)
    return letters


def _input_axes(traced: Any, letters: Letters, program: ExportedProgram) -> tuple[Axis, ...]:
    axes = []
    for index, formula in _dynamic_sizes(traced).items():
        lowest = {}
        for symbol in formula.free_symbols:
            bounds = program.range_constraints.get(symbol)
            # A Dim without `min` starts at 0, but empty tensors were never tried.
            lowest[symbol] = max(int(bounds.lower), 1) if bounds else 1
        axes.append(Axis(index, str(formula.xreplace(letters)), int(formula.xreplace(lowest))))
    return tuple(axes)


def _output_axes(traced: Any, letters: Letters) -> tuple[Axis, ...]:
    """A size that depends on the inputs' values, and not only on their sizes, has no formula."""
    axes = []
    for index, formula in _dynamic_sizes(traced).items():
        is_known = formula.free_symbols <= letters.keys()
        axes.append(Axis(index, str(formula.xreplace(letters)) if is_known else ""))
    return tuple(axes)


def _outputs(
    method: Method,
    program: ExportedProgram,
    edge: ExportedProgram,
    input_ports: Sequence[Port],
    letters: Letters,
) -> tuple[Port, ...]:
    """A program first returns the inputs that it writes to, and then the model's outputs."""
    signature = edge.graph_signature
    positions = [signature.user_inputs.index(n) for n in signature.user_inputs_to_mutate.values()]
    returned = _returned(program)
    if len(positions) + len(returned) != len(method.outputs):
        return tuple(map(Port, method.outputs))

    ports = []
    for position, value in zip(positions, method.outputs):
        ports.append(replace(input_ports[position], value=value, updates=position))
    names = _output_names(program, returned)
    for name, traced, value in zip(names, returned, method.outputs[len(positions) :]):
        ports.append(Port(value, name, _output_axes(traced, letters)))
    return tuple(ports)


def _returned(program: ExportedProgram) -> list[Any]:
    """The fake tensor or the constant of each of the model's outputs."""
    results = program.graph.output_node().args[0]
    values = []
    for result, spec in zip(results, program.graph_signature.output_specs):
        if spec.kind.name == "USER_OUTPUT":
            values.append(result.meta.get("val") if isinstance(result, torch.fx.Node) else result)
    return values


def _output_names(program: ExportedProgram, returned: list[Any]) -> list[str]:
    """The same names as in a profile's `outputs`."""
    try:
        # Stand-ins take the place of None, which some output classes would drop.
        stand_ins = [each if torch.is_tensor(each) else torch.empty(0) for each in returned]
        structure = private.pytree.tree_unflatten(stand_ins, program.call_spec.out_spec)
        names = [name for name, _ in inputs.named_leaves(structure)]
    except Exception:  # the constructor of the user's output class may need real values
        names = []
    return names if len(names) == len(returned) else [""] * len(returned)


def _state(edge: ExportedProgram) -> tuple[Port, ...]:
    held, signature = graph.weights(edge), edge.graph_signature
    names = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    ports = []
    for name in names:
        tensor = held[name]
        value = Value(_dtype(tensor), tuple(tensor.shape), tuple(tensor.dim_order()))
        ports.append(Port(value, name))
    return tuple(ports)


def describe_changes(subject: Subject, method: Method) -> tuple[str, ...]:
    """One sentence for each difference. An app that ignores one fails, or misreads memory."""
    taken = [value for value in method.inputs if value.shape is not None]
    given = [value for value in method.outputs if value.shape is not None]
    sentences = []
    for was, now in _changed_dtypes(subject.example.tensors(), taken):
        sentences.append(
            f"The program takes {now} where the model takes {was}, so convert those inputs."
        )
    if any(value.layout == "channels_last" for value in taken):
        sentences.append("The program takes its images in channels_last layout.")
    returned = list(filter(torch.is_tensor, _returned(subject.program)))
    for was, now in _changed_dtypes(returned, given):
        sentences.append(f"It returns {now} where the model returns {was}.")
    return tuple(sentences)


def _changed_dtypes(
    tensors: Sequence[torch.Tensor], stated: Sequence[Value]
) -> list[tuple[str, str]]:
    """Each pair of a dtype in the model and a different one in the program.

    Tensors are paired from the end, because a program first returns any inputs that it writes to.
    """
    pairs = set()
    for tensor, value in zip(reversed(tensors), reversed(stated)):
        if _dtype(tensor) != value.dtype:
            pairs.add((_dtype(tensor), value.dtype))
    return sorted(pairs)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
