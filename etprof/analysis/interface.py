"""How a program is called: its inputs, outputs and state, as records and in words."""

import math
from collections.abc import Iterable, Sequence

from etprof.analysis.words import count, listed
from etprof.records.measurement import Measurement
from etprof.records.program import CONTIGUOUS, Interface, Method, Port, Value

_FEW = 4  # a summary lists at most this many outputs or state tensors


def of(method: Method) -> Interface:
    """The interface of one of the program's methods, with as much as is known of it.

    Without the model, that is what the .pte states: no lower bounds, and only the keywords' names.
    """
    if method.interface:
        return method.interface
    input_names = method.input_names
    if not input_names and len(method.keywords) == len(method.inputs):
        input_names = method.keywords  # an older saved result has only these
    state = [Port(tensor.value) for tensor in method.tensors if tensor.role == "state"]
    return Interface(
        _ports(method.inputs, input_names),
        _ports(method.outputs, method.output_names),
        tuple(state),
    )


def _ports(values: Sequence[Value], names: Sequence[str]) -> tuple[Port, ...]:
    if len(names) != len(values):
        return tuple(map(Port, values))
    return tuple(map(Port, values, names))


def describe_type(port: Port) -> str:
    """A port's dtype, sizes and layout, as in "int64[1, n from 1 to 64], contiguous"."""
    value = port.value
    if value.shape is None:
        return str(value) if value.dtype == "Null" else f"{value.dtype.lower()} {value}"
    sizes = list(map(str, value.shape))
    for axis in port.axes:
        bound = sizes[axis.index]
        limits = f"up to {bound}" if axis.minimum is None else f"from {axis.minimum} to {bound}"
        sizes[axis.index] = f"{axis.size} {limits}".strip()
    only_bounds = " up to " if value.dynamic and not port.axes else ""
    text = f"{value.dtype}{only_bounds}[{', '.join(sizes)}]"
    if value.layout == CONTIGUOUS and len(sizes) < 4:
        return text  # only images are commonly in another layout
    return f"{text} {value.layout}"


def describe(measurement: Measurement, method: Method, brief: bool = False) -> dict[str, str]:
    """Describe a method's "Inputs", "Outputs" and "State". `brief` shortens the last two."""
    interface = of(method)
    most = _FEW if brief else math.inf
    inputs = _numbered(interface.inputs, math.inf, remark=", fixed at export")
    return {
        "Inputs": " ".join([inputs, *warnings(measurement, method)]),
        "Outputs": _numbered(interface.outputs, most),
        "State": _describe_state(interface.state, most),
    }


def describe_phases(phases: Iterable[Measurement]) -> dict[str, str]:
    """Briefly describe each method that the phases call. If there are several, name them."""
    by_name = {each.method.name: (each, each.method) for each in phases if each.method}
    described = {}
    for name, (measurement, method) in by_name.items():
        for topic, text in describe(measurement, method, brief=True).items():
            described[f"{topic} of {name}" if len(by_name) > 1 else topic] = text
    return described


def warnings(measurement: Measurement, method: Method) -> list[str]:
    """The ways in which calling the program differs from calling the model. One sentence each."""
    interface = of(method)
    sentences = []
    if interface.signature_order:
        sentences.append(
            "This order differs from the model's signature, which has "
            f"{listed(interface.signature_order)}. The runtime takes inputs by position only."
        )
    if method.keywords and not any(port.name for port in interface.inputs):
        sentences.append(f"The last inputs are from the keywords {listed(method.keywords)}.")
    if method is measurement.method:
        sentences += measurement.interface_changes
    return sentences


def _numbered(ports: Sequence[Port], most: float, remark: str = "") -> str:
    """List the ports by position. `remark` follows each that is not a tensor."""
    entries = []
    for position, port in enumerate(ports):
        if position == most:
            entries.append(f"and {len(ports) - position} more")
            break
        name = "" if port.name == str(position) else port.name
        if port.updates is not None:
            name = f"the updated {name}"
        label = f"({position}) {name}:" if name else f"({position})"
        entries.append(f"{label} {describe_type(port)}{remark if port.value.shape is None else ''}")
    return f"{'; '.join(entries) or 'None'}."


def _describe_state(state: Sequence[Port], most: float) -> str:
    if not state:
        return "None."
    entries = [f"{port.name} {describe_type(port)}".strip() for port in state]
    if len(entries) > most:
        entries = [f"{count(len(entries), 'tensor')}, such as {entries[0]}"]
    return f"{'; '.join(entries)}. It lasts from call to call, until the program is loaded again."
