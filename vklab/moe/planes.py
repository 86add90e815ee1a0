"""Take ggml's blocks apart, without loss, into planes of codes and scales. Each `split_…` takes a row per block."""

from typing import NamedTuple

import numpy as np

from vklab.moe import k_quants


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
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def split_f32(blocks: np.ndarray) -> Planes:
    return Planes(blocks.view(np.uint32), np.abs(blocks.view(np.float32)))


def split_f16(blocks: np.ndarray) -> Planes:
    return Planes(blocks.view(np.uint16), (blocks.view(np.uint16) & 0x7FFF).view(np.float16))


def split_bf16(blocks: np.ndarray) -> Planes:
    codes = blocks.view(np.uint16)
    return Planes(codes, ((codes & 0x7FFF).astype(np.uint32) << 16).view(np.float32))


def split_q8_0(blocks: np.ndarray) -> Planes:
    return Planes(blocks[:, 2:] ^ 0x80, 128 * magnitude(blocks, 0), blocks[:, :2])


def _codes_of_32(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Q4_0, Q4_1, Q5_0 and Q5_1 end in 16 bytes of nibbles. Fifth bits come just before."""
    codes = unpack(blocks[:, -16:], 4, 16)
    return codes | unpack(blocks[:, -20:-16], 1, 1) << 4 if bits == 5 else codes


def split_with_scale(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_0 and Q5_0."""
    return Planes(_codes_of_32(blocks, bits), (1 << bits - 1) * magnitude(blocks, 0), blocks[:, :2])


def split_with_offset(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_1 and Q5_1."""
    peaks = (1 << bits) * magnitude(blocks, 0) + magnitude(blocks, 2)
    return Planes(_codes_of_32(blocks, bits), peaks, coarse=blocks[:, :4])


def split_mxfp4(blocks: np.ndarray) -> Planes:
    return Planes(unpack(blocks[:, 1:], 4, 16), np.ldexp(6.0, blocks[:, :1].astype(np.int32) - 127), blocks[:, :1])


def split_q2_k(blocks: np.ndarray) -> Planes:
    """Sixteen bytes of 4-bit scale and minimum, the codes, then an f16 unit for scales and one for minimums."""
    peaks = 15 * (4 * magnitude(blocks, 80) + magnitude(blocks, 82))
    return Planes(unpack(blocks[:, 16:80], 2, 32), peaks, blocks[:, :16], blocks[:, 80:])


def split_q3_k(blocks: np.ndarray) -> Planes:
    """Third bits, low bits, sixteen 6-bit scales and their f16 unit. The scales become signed bytes, as in Q6_K."""
    codes = unpack(blocks[:, 32:96], 2, 32) | unpack(blocks[:, :32], 1, 32) << 2
    scales = (unpack(blocks[:, 96:104], 4, 8) | unpack(blocks[:, 104:108], 2, 4) << 4) - np.uint8(32)
    return Planes(codes, 32 * 4 * magnitude(blocks, 108), scales, np.tile(blocks[:, 108:], 2))


def split_k(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_K and Q5_K: f16 units for scale and minimum, eight 6-bit multiples of each, then the codes."""
    codes = unpack(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= unpack(blocks[:, 16:48], 1, 32) << 4
    peaks = 63 * ((1 << bits) * magnitude(blocks, 0) + magnitude(blocks, 2))
    return Planes(codes, peaks, k_quants.unpack_multiples(blocks[:, 4:16]), blocks[:, :4])


def split_q6_k(blocks: np.ndarray) -> Planes:
    codes = unpack(blocks[:, :128], 4, 64) | unpack(blocks[:, 128:192], 2, 32) << 4
    return Planes(codes, 128 * 32 * magnitude(blocks, 208), blocks[:, 192:208], np.tile(blocks[:, 208:], 2))
