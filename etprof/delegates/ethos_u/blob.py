"""An Ethos-U delegate's blob: blocks, each with a 16-byte name and a size, as backends/arm/arm_vela.py packs them."""

_HEADER = 32
_EXTERNAL = 1  # the block holds only the key of its data


def read(blob: memoryview) -> tuple[int, int, set[str]]:
    """The bytes of its weights, those of the scratch memory that it needs, and the keys of blocks outside it."""
    blocks, keys, at = {}, set(), 0
    while at + _HEADER <= len(blob):
        size = int.from_bytes(blob[at + 16 : at + 20], "little")
        body = blob[at + _HEADER : at + _HEADER + size]
        if blob[at + 20] == _EXTERNAL:
            keys.add(str(body, "ascii", "replace"))
        else:
            blocks[bytes(blob[at : at + 16]).rstrip(b"\0")] = body
        at += _HEADER + size + -size % 16
    stated = blocks.get(b"scratch_size")
    scratch = (
        len(blocks.get(b"scratch_data", b""))
        if stated is None
        else int.from_bytes(stated[:8], "little")
    )
    return len(blocks.get(b"weight_data", b"")), scratch, keys
