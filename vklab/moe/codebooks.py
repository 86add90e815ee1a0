"""The IQ formats, in which an index picks several weights at once from a codebook.

The codebooks come from the gguf package. shaders/formats/codebook.glsl reads them and the planes that are made here.
Every block starts with an f16 unit.
"""

from functools import cache

import gguf
import numpy as np

from vklab.moe.planes import Planes, magnitude, unpack


@cache
def codebook(name: str) -> np.ndarray:
    """float16 [entries, weights], exactly.

    IQ4 has 16 levels, and an entry here is any two of them, which halves the look-ups. IQ2 and IQ3 have magnitudes.
    Their constant factor is put into the entries, so that in all of them the scale is unit · (2n + 1) for a 4-bit n.
    """
    if name.startswith("IQ4"):
        levels = np.array(gguf.quants.IQ4_NL.kvalues, np.float16)
        return levels[unpack(np.arange(256, dtype=np.uint8)[:, None], 4, 1)]
    source = getattr(gguf.quants, name)
    source.init_grid()
    factor = {"IQ3_S": 1, "IQ3_XXS": 1 / 4}.get(name, 1 / 8)
    return (factor * source.grid.reshape(source.grid_shape)).astype(np.float16)


def _peaks(blocks: np.ndarray, name: str, largest_multiple: int) -> np.ndarray:
    return largest_multiple * float(np.abs(codebook(name)).max()) * magnitude(blocks, 0)


def _level_pairs(nibbles: np.ndarray) -> np.ndarray:
    codes = unpack(nibbles, 4, 16)
    return codes[:, ::2] | codes[:, 1::2] << 4


def split_iq4_nl(blocks: np.ndarray) -> Planes:
    return Planes(_level_pairs(blocks[:, 2:]), _peaks(blocks, "IQ4_NL", 1), blocks[:, :2])


def split_iq4_xs(blocks: np.ndarray) -> Planes:
    """Eight 6-bit scales, their high bits first, then the codes."""
    scales = unpack(blocks[:, 4:8], 4, 1) | unpack(blocks[:, 2:4], 2, 1) << 4
    return Planes(_level_pairs(blocks[:, 8:]), _peaks(blocks, "IQ4_XS", 32), scales, blocks[:, :2])


def _signed(blocks: np.ndarray, name: str, indices: np.ndarray, fine: np.ndarray, sign_bytes: np.ndarray) -> Planes:
    signs = np.unpackbits(sign_bytes, axis=1, bitorder="little")
    return Planes(indices, _peaks(blocks, name, 31), fine, blocks[:, :2], signs)


def _with_eighth_sign(seven_signs: np.ndarray) -> np.ndarray:
    """The smaller formats leave out every eighth sign: it makes the number of negative weights even."""
    return np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[seven_signs].reshape(len(seven_signs), -1)


def _split_xxs(blocks: np.ndarray, name: str, indices: np.ndarray, words: np.ndarray) -> Planes:
    """A word for 32 weights has four times seven signs, then n. `fine` gets a nibble of n for every 16 weights."""
    sign_bytes = _with_eighth_sign(words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127)
    return _signed(blocks, name, indices, (words >> 28).astype(np.uint8) * 0x11, sign_bytes)


def split_iq2_xxs(blocks: np.ndarray) -> Planes:
    words = blocks[:, 2:].view(np.uint32)
    return _split_xxs(blocks, "IQ2_XXS", np.ascontiguousarray(words[:, ::2]).view(np.uint8), words[:, 1::2])


def split_iq3_xxs(blocks: np.ndarray) -> Planes:
    return _split_xxs(blocks, "IQ3_XXS", blocks[:, 2:66], blocks[:, 66:].view(np.uint32))


# The other three have more than 256 entries. Their `fine` has a byte for every 16 weights: n in its low nibble, and in
# its high one the bits of those weights' indices beyond the eighth.


def split_iq2_xs(blocks: np.ndarray) -> Planes:
    """For each entry 9 bits of index and 7 signs, then sixteen n."""
    indices, rest = blocks[:, 2:66:2], blocks[:, 3:66:2]
    fine = unpack(blocks[:, 66:], 4, 1) | (rest[:, ::2] & 1) << 4 | (rest[:, 1::2] & 1) << 6
    return _signed(blocks, "IQ2_XS", indices, fine, _with_eighth_sign(rest >> 1))


def split_iq2_s(blocks: np.ndarray) -> Planes:
    """Indices, signs, two more bits of each index, then sixteen n."""
    fine = unpack(blocks[:, 74:], 4, 1) | unpack(blocks[:, 66:74], 4, 1) << 4
    return _signed(blocks, "IQ2_S", blocks[:, 2:34], fine, blocks[:, 34:66])


def split_iq3_s(blocks: np.ndarray) -> Planes:
    """Indices, one more bit of each, signs, then eight n."""
    fine = unpack(blocks[:, 106:], 4, 1).repeat(2, axis=1) | unpack(blocks[:, 66:74], 4, 1) << 4
    return _signed(blocks, "IQ3_S", blocks[:, 2:66], fine, blocks[:, 74:106])
