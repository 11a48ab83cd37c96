"""The reader for Ethos-U. A board's ETDump times the driver's phases, but not the NPU's layers."""

from etprof.delegates.reader import DelegateReader
from etprof.records.program import Blob, Library
from etprof.records.recipe import Recipe

_HEADER_BYTES = 32
_ALIGNMENT = 16
_EXTERNAL = 1  # the block holds only the key of its data


class EthosUReader(DelegateReader):
    backend = "ethos-u"
    library = Library("executorch_delegate_ethos_u")
    title = "Ethos-U"
    is_built = fixed_scales = needs_simulator = True
    time_unit = "cycles"
    npu_event = "EthosUBackend::execute()NPU"

    def read_blob(self, blob: memoryview) -> Blob:
        """Parse the blocks that backends/arm/arm_vela.py packs, each with a name and a size."""
        blocks, keys, at = {}, set(), 0
        while at + _HEADER_BYTES <= len(blob):
            header, rest = bytes(blob[at : at + _HEADER_BYTES]), blob[at + _HEADER_BYTES :]
            size = int.from_bytes(header[16:20], "little")
            if header[20] == _EXTERNAL:
                keys.add(str(rest[:size], "ascii", "replace"))
            else:
                blocks[header[:16].rstrip(b"\0")] = rest[:size]
            at += _HEADER_BYTES + size + -size % _ALIGNMENT
        if b"scratch_size" in blocks:
            scratch = int.from_bytes(blocks[b"scratch_size"][:8], "little")
        else:
            scratch = len(blocks.get(b"scratch_data", b""))
        return Blob(len(blocks.get(b"weight_data", b"")), scratch_bytes=scratch, keys=keys)

    def sram_advice(self, recipe: Recipe, budget: int) -> str:
        advice = "Vela stores channels in groups of 16."
        if not any("--arena-cache-size" in flag for flag in recipe.options.get("vela_flags", ())):
            options = {"vela_flags": [f"--arena-cache-size={budget}"]}
            advice += f" Or try trading cycles for memory: options={options}."
        return advice
