"""How a language model's program is called, read from its .pte.

A program from ExecuTorch's exporter takes tokens and the position of the first one. A program from
transformers' exporter takes the position of every token. Both index the cache by position, so
position 0 starts a new prompt.

As in ExecuTorch's `TextLLMRunner`, the prompt goes to `forward`, or to `prefill` if there is no
`forward`. The later tokens go to `decode` if there is one, and else to the same method.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from etprof.devices.session import Step
from etprof.errors import EtprofError
from etprof.records.program import DEFAULT_METHOD, Method, Program, Value

# The constant methods from which ExecuTorch's LLM runner reads a program's settings.
MAX_LENGTH, LONGEST_STEP, END_TOKENS = "get_max_context_len", "get_max_seq_len", "get_eos_ids"
_END_TOKEN = "get_eos_id"  # optimum-executorch writes this one
PREFILL, DECODE = "prefill", "decode"
_ADVICE = (
    "a .pte from ExecuTorch's export_llm with a KV cache, or from transformers' "
    "TorchExportableModuleForDecoderOnlyLM. etprof.profile takes any other"
)


@dataclass(frozen=True)
class Convention:
    method: Method
    tokens: Value
    positions: Value
    logits: int  # the position of the logits among the outputs
    max_length: int | None  # None where the program does not say
    end_tokens: tuple[int, ...]
    separate_decode: "Convention | None" = None

    @property
    def decode(self) -> "Convention":
        """How the tokens after the prompt are fed."""
        return self.separate_decode or self

    @property
    def longest_step(self) -> int:
        return _shape(self.tokens)[1]

    @property
    def vocabulary(self) -> int:
        return _shape(self.method.outputs[self.logits])[-1]

    def steps(self, tokens: Sequence[int], start: int, longest: int | None = None) -> list[Step]:
        """The calls that feed `tokens` from position `start`, at most `longest` at a time."""
        size = min(longest or self.longest_step, self.longest_step)
        offsets = range(0, len(tokens), size)
        return [self.step(tokens[offset : offset + size], start + offset) for offset in offsets]

    def step(self, tokens: Sequence[int], start: int) -> Step:
        count = len(tokens) if self.positions.dynamic else 1
        inputs = [
            np.array([tokens], self.tokens.dtype),
            np.arange(start, start + count, dtype=self.positions.dtype),
        ]
        return self.method.name, inputs if self.method.inputs[0] is self.tokens else inputs[::-1]

    def last_logits(self, outputs: Sequence[Any]) -> np.ndarray:
        return np.asarray(outputs[self.logits]).reshape(-1, self.vocabulary)[-1]


def choose_prefill(names: Collection[str]) -> str | None:
    """The method that takes the prompt. None stands for `forward`, or the only method."""
    return PREFILL if PREFILL in names and DEFAULT_METHOD not in names else None


def read(program: Program) -> Convention:
    """Raises if the program is not a language model with a KV cache."""
    prefill, *others = program.methods
    found = _read_method(prefill, program)
    decode = next((each for each in others if each.name == DECODE), None)
    if decode is None:
        return found
    separate = _read_method(decode, program)
    if not _shares_state(prefill, decode):
        raise EtprofError(
            "Reading the program",
            f"{prefill.name} and {DECODE} each have a KV cache of their own, so {DECODE} would "
            "not see the prompt",
            "lower both methods with MemoryPlanningPass(share_mutable_buffers=True), and give "
            "their buffers the same names",
        )
    return replace(found, separate_decode=separate)


def _shares_state(prefill: Method, decode: Method) -> bool:
    """ExecuTorch plans shared buffers at the same offsets, in an arena that holds nothing else."""
    places = []
    for method in (prefill, decode):
        state = [each for each in method.tensors if each.role == "state"]
        other_arenas = {each.memory for each in method.tensors if each.role != "state"}
        if any(each.memory in other_arenas for each in state):
            return False
        places.append({(each.memory, each.offset, each.bytes) for each in state})
    return places[0] == places[1]


def _read_method(method: Method, program: Program) -> Convention:
    integers = [each for each in method.inputs if each.dtype in ("int32", "int64")]
    tokens = [each for each in integers if len(_shape(each)) == 2 and _shape(each)[0] == 1]
    positions = [each for each in integers if len(_shape(each)) == 1]
    logits = [
        number
        for number, each in enumerate(method.outputs)
        if "float" in each.dtype and len(_shape(each)) in (2, 3)
    ]
    if not (len(method.inputs) == 2 and tokens and positions and logits):
        takes, gives = (", ".join(map(str, each)) for each in (method.inputs, method.outputs))
        raise _refusal(
            f"it is no language model with a cache: {method.name} takes ({takes}) and gives "
            f"({gives}), where tokens and their position should give logits"
        )
    if not _caches(method):
        raise _refusal("it keeps no KV cache")
    if not tokens[0].dynamic and _shape(tokens[0])[1] > 1:
        raise _refusal(
            f"{method.name} takes exactly {_shape(tokens[0])[1]} tokens, so it can take neither "
            "one token nor a prompt of another length"
        )

    stated = {each.name: _integers(each) for each in program.methods[1:]}
    lengths = stated.get(MAX_LENGTH) or stated.get(LONGEST_STEP)
    max_length = lengths[0] if lengths else None
    # transformers' cache is (batch, head, position, width). Others put the position first.
    shapes = [_shape(each) for each in _caches(method)]
    is_transformers = positions[0].dynamic or all(shape[2] > shape[1] for shape in shapes)
    if max_length is None and is_transformers:
        max_length = min(shape[2] for shape in shapes)
    ends = stated.get(END_TOKENS) or stated.get(_END_TOKEN, ())
    return Convention(method, tokens[0], positions[0], logits[0], max_length, ends)


def _shape(value: Value) -> tuple[int, ...]:
    return value.shape or ()


def _caches(method: Method) -> list[Value]:
    held = [each.value for each in method.tensors if each.role == "state"]
    return [each for each in held if len(_shape(each)) == 4]


def _integers(method: Method) -> tuple[int, ...]:
    """What a constant method returns."""
    return tuple(each.frozen for each in method.outputs if type(each.frozen) is int)


def _refusal(cause: str) -> EtprofError:
    return EtprofError("Reading the program", cause, _ADVICE)
