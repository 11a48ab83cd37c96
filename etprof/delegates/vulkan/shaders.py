"""Parses the names of Vulkan's shader events.

A name is almost JSON, but can contain numbers such as `inf`, so regular expressions read it
(backends/vulkan/runtime/graph/ops/DispatchNode.cpp). A cast between float types runs as a blit, an
image copy that needs no shader. The GPU times it like a shader, but its name has only the two
types, as in `{Blit_Float_to_Half, "dispatch_id": 3}` (BlitNode.cpp, in the same folder).
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from etprof.records.program import DelegateNode

_KERNEL = re.compile(r'"kernel_name": "([^"]*)"')
_OPERATOR = re.compile(r'"name": "([^"]*)"')
_NODE = re.compile(r'"delegate_node_id": (\d+)')
_COUNT = re.compile(r'"operator_id": (\d+)')
_BLIT = re.compile(r"^\{(Blit_\w+)")
_CASTS = ("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")


@dataclass(frozen=True)
class Shader:
    name: str
    operator: str = ""  # as the blob spells it
    node: int | None = None  # the index of its operator in the blob
    stages: bool = False  # it copies an input to the GPU's layout, or an output from it
    is_blit: bool = False


def is_shader(event: str) -> bool:
    return event.startswith("{") and bool(_KERNEL.search(event) or _BLIT.search(event))


def parse(events: Iterable[str]) -> list[Shader]:
    """Parse the shader events of one delegate call, in order.

    A staging (input or output copy) shader belongs to no operator, although it carries the name and
    id of the last operator loaded. Older runtimes log no node id, only a count of all operators
    that the process has loaded. There, the first input's staging shader gives the count's offset.
    """
    shaders: list[Shader] = []
    loaded_before = None
    for event in events:
        if blit := _find(_BLIT, event):
            shaders.append(Shader(blit, is_blit=True))
            continue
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


def place_blits(shaders: Sequence[Shader], chain: Sequence[DelegateNode]) -> list[Shader]:
    """Match each blit to the cast in `chain` that it computes.

    A blit's `dispatch_id` counts dispatches, not operators, so it is of no use here. But blits run
    in the chain's order, and each is one of the casts that have no shader.
    """
    with_shader = {shader.node for shader in shaders}
    casts = [at for at, node in enumerate(chain) if node.kind in _CASTS and at not in with_shader]
    blits = [at for at, shader in enumerate(shaders) if shader.is_blit]
    placed = list(shaders)
    if len(blits) == len(casts):
        for blit, cast in zip(blits, casts):
            placed[blit] = replace(shaders[blit], operator=chain[cast].kind, node=cast)
    return placed


def _find(pattern: re.Pattern[str], event: str) -> str:
    match = pattern.search(event)
    return match[1] if match else ""
