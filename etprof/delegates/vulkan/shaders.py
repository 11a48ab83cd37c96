"""What the name of a shader's event says.

It is JSON, but for numbers such as `inf`, so it is searched and not parsed
(backends/vulkan/runtime/graph/ops/DispatchNode.cpp).
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_KERNEL = re.compile(r'"kernel_name": "([^"]*)"')
_OPERATOR = re.compile(r'"name": "([^"]*)"')
_NODE = re.compile(r'"delegate_node_id": (\d+)')
_COUNT = re.compile(r'"operator_id": (\d+)')


@dataclass(frozen=True)
class Shader:
    name: str
    operator: str = ""  # as the blob spells it
    node: int | None = None  # its operator's place in the blob's chain
    stages: bool = False  # it copies an input to the GPU's layout, or an output from it


def is_shader(event: str) -> bool:
    return event.startswith("{") and bool(_KERNEL.search(event))


def parse(events: Iterable[str]) -> list[Shader]:
    """The shaders of one delegate call, in order.

    A staging shader is no operator's, though it carries the name and the id of the last one that
    was loaded. Older runtimes give no node's id, but count all the operators that the process has
    loaded; there the inputs' shaders tell where that count stood.
    """
    shaders: list[Shader] = []
    loaded_before = None
    for event in events:
        name, node, count = (_find(each, event) for each in (_KERNEL, _NODE, _COUNT))
        if name.startswith("nchw_to_") and count and not shaders:
            loaded_before = int(count)
        if name.startswith("nchw_to_") or "_to_nchw" in name:
            shaders.append(Shader(name, stages=True))
            continue
        place = int(node) if node else None
        if place is None and count and loaded_before is not None:
            place = int(count) - loaded_before - 1
        shaders.append(Shader(name, _find(_OPERATOR, event), place))
    return shaders


def _find(pattern: re.Pattern[str], event: str) -> str:
    match = pattern.search(event)
    return match[1] if match else ""
