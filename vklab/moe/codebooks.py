"""The IQ formats, in which an index picks several weights at once from a codebook.

The codebooks come from the gguf package. shaders/formats/codebook.glsl reads them and the planes that are made here.
Every block starts with an f16 unit.
"""

from functools import cache

import gguf
import numpy as np

from vklab.moe.planes import Planes, magnitude, unpack

_FACTORS = {"IQ3_S": 1, "IQ3_XXS": 1 / 4, "IQ2_S": 1 / 8, "IQ2_XS": 1 / 8, "IQ2_XXS": 1 / 8}


@cache
def codebook(name: str) -> np.ndarray:
    """float16 [entries, weights], exactly.

    IQ4 has 16 levels, and an entry here is any two of them, which halves the look-ups. IQ2 and IQ3 have magnitudes.
    Their constant factor is put into the entries, so that in all of them the scale is unit · (2n + 1) for a 4-bit n.
    """
    if name.startswith("IQ4"):
        levels = np.array(gguf.quants.IQ4_NL.kvalues, np.float16)
        every_byte = np.arange(256, dtype=np.uint8)[:, None]
        return levels[unpack(every_byte, bits=4, run=1)]
    decoder = getattr(gguf.quants, name)
    decoder.init_grid()
    return (_FACTORS[name] * decoder.grid.reshape(decoder.grid_shape)).astype(np.float16)


def _peaks(blocks: np.ndarray, name: str, largest_multiple: int) -> np.ndarray:
    return largest_multiple * float(np.abs(codebook(name)).max()) * magnitude(blocks, 0)


def _level_pairs(nibbles: np.ndarray) -> np.ndarray:
    """A byte for each two neighbouring weights, which is their index in the codebook."""
    codes = unpack(nibbles, bits=4, run=16)
    return codes[:, ::2] | (codes[:, 1::2] << 4)


def split_iq4_nl(blocks: np.ndarray) -> Planes:
    """After the unit, 32 nibbles."""
    return Planes(_level_pairs(blocks[:, 2:]), _peaks(blocks, "IQ4_NL", 1), fine=blocks[:, :2])


def split_iq4_xs(blocks: np.ndarray) -> Planes:
    """After the unit, eight 6-bit scales with their high bits first, then the nibbles."""
    scales = unpack(blocks[:, 4:8], bits=4, run=1)
    scales |= unpack(blocks[:, 2:4], bits=2, run=1) << 4
    return Planes(_level_pairs(blocks[:, 8:]), _peaks(blocks, "IQ4_XS", 32), fine=scales, coarse=blocks[:, :2])


def _signed_planes(
    blocks: np.ndarray, name: str, indices: np.ndarray, fine: np.ndarray, sign_bytes: np.ndarray
) -> Planes:
    signs = np.unpackbits(sign_bytes, axis=1, bitorder="little")
    return Planes(indices, _peaks(blocks, name, 31), fine=fine, coarse=blocks[:, :2], signs=signs)


def _with_eighth_sign(seven_signs: np.ndarray) -> np.ndarray:
    """The smaller formats leave out every eighth sign: it makes the number of negative weights even."""
    eight_signs = np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)
    return eight_signs[seven_signs].reshape(len(seven_signs), -1)


def _split_xxs(blocks: np.ndarray, name: str, indices: np.ndarray, words: np.ndarray) -> Planes:
    """A word for 32 weights has four times seven signs, then n. `fine` gets a nibble of n for every 16 weights."""
    seven_signs = (words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32)) & 127
    n = (words >> 28).astype(np.uint8)
    return _signed_planes(blocks, name, indices, n | (n << 4), _with_eighth_sign(seven_signs))


def split_iq2_xxs(blocks: np.ndarray) -> Planes:
    """After the unit, words of four indices alternate with words of signs and n."""
    words = blocks[:, 2:].view(np.uint32)
    indices = np.ascontiguousarray(words[:, ::2]).view(np.uint8)
    return _split_xxs(blocks, "IQ2_XXS", indices, words[:, 1::2])


def split_iq3_xxs(blocks: np.ndarray) -> Planes:
    """After the unit, 64 indices, then the words of signs and n."""
    return _split_xxs(blocks, "IQ3_XXS", blocks[:, 2:66], blocks[:, 66:].view(np.uint32))


# The other three have more than 256 entries. Their `fine` has a byte for every 16 weights: n in its low nibble, and in
# its high one the bits of those weights' indices beyond the eighth.


def split_iq2_xs(blocks: np.ndarray) -> Planes:
    """After the unit, 9 bits of index and 7 signs for each entry, then sixteen n."""
    indices = blocks[:, 2:66:2]
    high_bytes = blocks[:, 3:66:2]
    ninth_bits = high_bytes & 1
    fine = unpack(blocks[:, 66:], bits=4, run=1) | (ninth_bits[:, ::2] << 4) | (ninth_bits[:, 1::2] << 6)
    return _signed_planes(blocks, "IQ2_XS", indices, fine, _with_eighth_sign(high_bytes >> 1))


def split_iq2_s(blocks: np.ndarray) -> Planes:
    """After the unit, indices, signs, two more bits of each index, then sixteen n."""
    fine = unpack(blocks[:, 74:], bits=4, run=1)
    fine |= unpack(blocks[:, 66:74], bits=4, run=1) << 4
    return _signed_planes(blocks, "IQ2_S", blocks[:, 2:34], fine, blocks[:, 34:66])


def split_iq3_s(blocks: np.ndarray) -> Planes:
    """After the unit, indices, one more bit of each, signs, then eight n."""
    fine = unpack(blocks[:, 106:], bits=4, run=1).repeat(2, axis=1)
    fine |= unpack(blocks[:, 66:74], bits=4, run=1) << 4
    return _signed_planes(blocks, "IQ3_S", blocks[:, 2:66], fine, blocks[:, 74:106])
