"""How an encoder-decoder's program is called, read from its .pte.

The methods have optimum-executorch's names. Its `text_decoder` takes tokens, the encoder's output
and their position. etprof's takes only tokens and their position, since `encoder` leaves the
cross-attention's keys and values in state that the two methods share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from etprof.devices.session import Step
from etprof.devices.signature import check_inputs
from etprof.errors import EtprofError
from etprof.records.program import Method, Program
from etprof.scenarios.generation import convention
from etprof.scenarios.generation.convention import Convention
from etprof.scenarios.generation.encoder_decoder.sources import Source

ENCODER, DECODER = "encoder", "text_decoder"
START_TOKEN = "decoder_start_token_id"  # a constant method
_ADVICE = "a .pte from optimum-executorch, or one that etprof.profile_generation built"


@dataclass(frozen=True)
class Calling:
    encoder: Method
    decoder: Convention  # without the input for the encoder's output
    encoded_input: int | None  # the position of that input, if the decoder has it
    start_token: int | None

    @property
    def takes_text(self) -> bool:
        return "int" in self.encoder.inputs[0].dtype

    def encode(self, source: Source) -> Step:
        values = source.values.numpy()
        return ENCODER, [values.astype(self.encoder.inputs[0].dtype) if source.is_text else values]

    def with_encoded(self, inputs: Sequence[Any], encoded: Any) -> list[Any]:
        """Add the encoder's output to the inputs of a decoder's step, if it takes that."""
        if self.encoded_input is None:
            return list(inputs)
        return [*inputs[: self.encoded_input], encoded, *inputs[self.encoded_input :]]

    def check_fit(self, source: Source, number: int) -> None:
        try:
            check_inputs(self.encode(source)[1], self.encoder)
        except EtprofError:
            cause = (
                f"prompt {number} has the shape {list(source.values.shape)}, and the program's "
                f"encoder takes {self.encoder.inputs[0]}"
            )
            raise EtprofError("Reading the prompts", cause, "a prompt that fits") from None


def read(program: Program) -> Calling:
    methods = {method.name: method for method in program.methods}
    encoder, decoder = methods.pop(ENCODER), methods.pop(DECODER)
    if len(encoder.inputs) != 1 or encoder.inputs[0].shape is None or len(encoder.outputs) != 1:
        takes, gives = (", ".join(map(str, each)) for each in (encoder.inputs, encoder.outputs))
        cause = f"{ENCODER} takes ({takes}) and gives ({gives}), where each should be one tensor"
        raise EtprofError("Reading the program", cause, _ADVICE)

    floats = [number for number, each in enumerate(decoder.inputs) if "float" in each.dtype]
    encoded_input = floats[0] if floats else None
    if encoded_input is None and not any(each.role == "state" for each in encoder.tensors):
        cause = f"{DECODER} does not take the encoder's output, and shares no state with {ENCODER}"
        raise EtprofError("Reading the program", cause, _ADVICE)
    others = tuple(each for number, each in enumerate(decoder.inputs) if number != encoded_input)
    alone = replace(program, methods=(replace(decoder, inputs=others), *methods.values()))

    stated = methods[START_TOKEN].outputs[0].frozen if START_TOKEN in methods else None
    start_token = stated if type(stated) is int else None
    return Calling(encoder, convention.read(alone), encoded_input, start_token)
