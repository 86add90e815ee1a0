"""Take ggml's blocks apart, without loss, into planes of codes and scales.

Each `split_…` takes uint8 [blocks, bytes]. Its docstring has the fields of a block, in their order.
"""

from typing import NamedTuple

import numpy as np


class Planes(NamedTuple):
    """Each field has one row per block."""

    codes: np.ndarray  # an unsigned integer per weight; with a codebook, a byte of index per entry
    peaks: np.ndarray  # a bound on the magnitude of the block's weights
    fine: np.ndarray | None = None  # bytes of scale for runs of 16 or 32 weights
    coarse: np.ndarray | None = None  # two or four bytes of scale for the whole block
    signs: np.ndarray | None = None  # 1 for each negative weight, where a codebook holds only magnitudes


def magnitude(blocks: np.ndarray, offset: int) -> np.ndarray:
    """The absolute value of the f16 at `offset` in each block."""
    return np.abs(blocks[:, offset : offset + 2].view(np.float16).astype(np.float32))


def unpack(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """ggml's packing: each `run` bytes hold `run` weights in their lowest `bits`, the next `run` above, and so on."""
    packed = np.ascontiguousarray(data).reshape(-1)
    mask = (1 << bits) - 1
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")  # numpy moves whole runs much faster than their bytes
    for index in range(8 // bits):
        runs[:, index] = ((packed >> bits * index) & mask).view(runs.dtype)
    return runs.view(np.uint8).reshape(len(data), -1)


def split_f32(blocks: np.ndarray) -> Planes:
    return Planes(codes=blocks.view(np.uint32), peaks=np.abs(blocks.view(np.float32)))


def split_f16(blocks: np.ndarray) -> Planes:
    codes = blocks.view(np.uint16)
    unsigned = codes & 0x7FFF  # quicker than np.abs on float16
    return Planes(codes, peaks=unsigned.view(np.float16))


def split_bf16(blocks: np.ndarray) -> Planes:
    codes = blocks.view(np.uint16)
    unsigned = (codes & 0x7FFF).astype(np.uint32)
    return Planes(codes, peaks=(unsigned << 16).view(np.float32))


def split_q8_0(blocks: np.ndarray) -> Planes:
    """An f16 scale, then 32 signed bytes. Flipping the sign bit adds 128, which makes them unsigned."""
    return Planes(codes=blocks[:, 2:] ^ 0x80, peaks=128 * magnitude(blocks, 0), fine=blocks[:, :2])


def _codes_of_32(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Q4_0, Q4_1, Q5_0 and Q5_1 end in 16 bytes of nibbles. Fifth bits come just before."""
    codes = unpack(blocks[:, -16:], bits=4, run=16)
    if bits == 5:
        codes |= unpack(blocks[:, -20:-16], bits=1, run=1) << 4
    return codes


def split_with_scale(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_0 and Q5_0: an f16 scale, then the codes."""
    peaks = 2 ** (bits - 1) * magnitude(blocks, 0)
    return Planes(_codes_of_32(blocks, bits), peaks, fine=blocks[:, :2])


def split_with_offset(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_1 and Q5_1: an f16 scale, an f16 offset, then the codes."""
    peaks = 2**bits * magnitude(blocks, 0) + magnitude(blocks, 2)
    return Planes(_codes_of_32(blocks, bits), peaks, coarse=blocks[:, :4])


def split_mxfp4(blocks: np.ndarray) -> Planes:
    """A byte of exponent, then 32 floats of 4 bits, of which the largest is 6."""
    exponents = blocks[:, :1]
    peaks = np.ldexp(6.0, exponents.astype(np.int32) - 127)
    return Planes(unpack(blocks[:, 1:], bits=4, run=16), peaks, fine=exponents)


def split_q2_k(blocks: np.ndarray) -> Planes:
    """Sixteen bytes of 4-bit scale and minimum, the codes, then an f16 unit for scales and one for minimums."""
    codes = unpack(blocks[:, 16:80], bits=2, run=32)
    peaks = 15 * (4 * magnitude(blocks, 80) + magnitude(blocks, 82))
    return Planes(codes, peaks, fine=blocks[:, :16], coarse=blocks[:, 80:])


def split_q3_k(blocks: np.ndarray) -> Planes:
    """Third bits, low bits, sixteen 6-bit scales and their f16 unit. The scales become signed bytes, as in Q6_K."""
    codes = unpack(blocks[:, 32:96], bits=2, run=32)
    codes |= unpack(blocks[:, :32], bits=1, run=32) << 2
    scales = unpack(blocks[:, 96:104], bits=4, run=8)
    scales |= unpack(blocks[:, 104:108], bits=2, run=4) << 4
    peaks = 32 * 4 * magnitude(blocks, 108)
    return Planes(codes, peaks, fine=scales - np.uint8(32), coarse=np.tile(blocks[:, 108:], 2))


def split_k(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_K and Q5_K: f16 units for scale and minimum, eight 6-bit multiples of each, any fifth bits, then nibbles."""
    codes = unpack(blocks[:, -128:], bits=4, run=32)
    if bits == 5:
        codes |= unpack(blocks[:, 16:48], bits=1, run=32) << 4
    peaks = 63 * (2**bits * magnitude(blocks, 0) + magnitude(blocks, 2))
    return Planes(codes, peaks, fine=_unpack_multiples(blocks[:, 4:16]), coarse=blocks[:, :4])


def _unpack_multiples(packed: np.ndarray) -> np.ndarray:
    """The 12 scale bytes of Q4_K and Q5_K → uint8 [blocks, 16]: scale, minimum, scale, minimum…

    Bytes 0–3 hold the first four scales, and bytes 4–7 the first four minimums. The other four of each have their low
    nibble in bytes 8–11, and their two high bits at the top of the bytes of the first four.
    """
    scale_bytes, minimum_bytes, nibbles = np.split(packed, 3, axis=1)
    scales = np.hstack([scale_bytes & 63, (nibbles & 15) | (scale_bytes >> 6 << 4)])
    minimums = np.hstack([minimum_bytes & 63, (nibbles >> 4) | (minimum_bytes >> 6 << 4)])
    return np.stack([scales, minimums], axis=-1).reshape(len(packed), 16)


def split_q6_k(blocks: np.ndarray) -> Planes:
    """Nibbles, two more bits of each code, sixteen signed bytes of scale, then their f16 unit."""
    codes = unpack(blocks[:, :128], bits=4, run=64)
    codes |= unpack(blocks[:, 128:192], bits=2, run=32) << 4
    peaks = 128 * 32 * magnitude(blocks, 208)
    return Planes(codes, peaks, fine=blocks[:, 192:208], coarse=np.tile(blocks[:, 208:], 2))
